#!/usr/bin/env bash
# Builds a manylinux wheel into dist/ with the given Python, and runs the main job from it.
set -euo pipefail
python=${1:?usage: tools/build_wheel.sh PYTHON}
cd "$(dirname "$0")/.."

tag=$("$python" -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
work=$PWD/build/wheels/$tag
"$python" -m venv "$work/venv"
export PATH=$work/venv/bin:$PATH
pip install --quiet -c requirements-dev.txt \
  torch scikit-build-core cmake ninja nlohmann-json pyyaml auditwheel patchelf

rm -rf "$work/built" "$work/repaired"
pip uninstall --quiet --yes torch-npu
pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$work/built" .
# The installed torch brings these. The wheel gets the oldest tag that this system's glibc allows.
auditwheel repair --exclude 'libtorch_cpu.so' --exclude 'libtorch_python.so' --exclude 'libc10.so' \
  --wheel-dir "$work/repaired" "$work"/built/*.whl

pip install --quiet "$work"/repaired/*.whl
# From another folder, so that Python cannot import the checkout instead.
(cd "$work" && TORCH_NPU_DRIVER=host timeout 900 \
  torchrun --nproc_per_node=8 --master-addr=127.0.0.1 "$OLDPWD/examples/train_fsdp2.py")
mkdir -p dist
cp "$work"/repaired/*.whl dist/
