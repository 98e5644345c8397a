import pytest

from frameworks.checks import (
    SAVE_EVERY,
    STEPS,
    AllChecks,
    FollowsCpu,
    Resumes,
    Trains,
    assert_same,
)
from frameworks.hugging_face import TrainerRecipe
from frameworks.recipe import Job, chat


class MixtureOfExperts(TrainerRecipe):
    framework = "ms-swift"
    key_heads = 2  # Ranks share out the heads if they can, and otherwise form a ring.
    options = ("--torch_dtype", "float32", "--bf16", "false", "--fp16", "false")
    cpu_ranks = 2
    loads_checkpoint_as_model = True

    def command(self, job):
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        model = self.environment.model("qwen3_moe", num_key_value_heads=self.key_heads, **experts)
        if job.resume_from and self.loads_checkpoint_as_model:
            model = self.checkpoint(job.resume_from, job.save_every)
        # The CPU has no attention for packed sequences.
        padded = "--attn_impl", "sdpa", "--padding_free", "false"
        return [
            *("swift", "sft", self.examples / "sft.yaml", "--model", model),
            *("--model_type", "qwen3_moe", "--template", "qwen3"),
            *("--dataset", job.data(chat), "--learning_rate", 1e-2),
            *self.options,
            *self.trainer_options(job),
            *((*padded, "--sequence_parallel_size", self.cpu_ranks) if job.device == "cpu" else ()),
        ]

    def variables(self, job):
        return {
            "ASCEND_RT_VISIBLE_DEVICES": "0,1",
            "NPROC_PER_NODE": self.cpu_ranks if job.device == "cpu" else self.ranks,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": job.port,
            "MODELSCOPE_CACHE": job.folder / "modelscope",
        }


class TestUlysses(MixtureOfExperts, AllChecks):
    def test_resuming_from_the_first_model_loses_the_experts_on_the_cpu_too(self, whole, tmp_path):
        first, metrics = whole
        self.loads_checkpoint_as_model = False
        resumed = {}
        for device in "npu", "cpu":
            (folder := tmp_path / device).mkdir()
            resumed[device] = self.train(Job(folder, STEPS, SAVE_EVERY, device, first.output))
            assert "missing keys in the checkpoint" in (folder / "log.txt").read_text()
        assert_same(resumed["npu"], resumed["cpu"], self.cpu_tolerance)
        step = SAVE_EVERY + 1
        assert resumed["cpu"][step] != pytest.approx(metrics[step], rel=10 * self.cpu_tolerance)


class TestRing(MixtureOfExperts, FollowsCpu, Trains):
    key_heads = 1
    cpu_ranks = 1  # The CPU has no ring, so one process sees the whole sequences.


class TestRingOnFsdp2InBfloat16(MixtureOfExperts, Resumes, Trains):
    key_heads = 1
    options = ("--fsdp", "fsdp2")
    loads_checkpoint_as_model = False
