import pytest

from frameworks import test_transformers
from frameworks.checks import SAVE_EVERY, STEPS, Drills, Resumes, Trains, assert_same
from frameworks.hugging_face import TrainerRecipe
from frameworks.recipe import Job


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    """The same script under DDP, whose losses no stage of ZeRO may change."""
    job = Job(tmp_path_factory.mktemp("cpu"), STEPS, SAVE_EVERY, device="cpu")
    return test_transformers.TestTrainer().train(job)


class Zero(TrainerRecipe, Resumes, Trains):
    framework = "deepspeed"
    needs_stand_in = True
    config: str

    def command(self, job):
        return [
            *("deepspeed", "--num_gpus", self.ranks),
            *("--master_addr", "127.0.0.1", "--master_port", job.port),
            *test_transformers.script(self, job),
            *("--deepspeed", self.examples / self.config),
        ]

    def variables(self, job):
        return {"TORCH_NPU_DRIVER": None}  # The stand-in must be enough.

    def test_follows_the_losses_of_the_cpu(self, whole, on_the_cpu):
        assert_same(whole[1], on_the_cpu, self.cpu_tolerance)


class TestZero2(Drills, Zero):
    config = "zero2.json"


class TestZero3(Zero):
    config = "zero3.json"


class TestZero3WithOffload(Zero):
    config = "zero3_offload.json"
    # Its Adam multiplies up the betas' powers step by step, and after a resume calls pow().
    resume_tolerance = 1e-5
