import os

# Before torch loads. The suite describes the host driver, whatever else this machine has.
os.environ["TORCH_NPU_DRIVER"] = "host"
os.environ["OMP_NUM_THREADS"] = "1"
