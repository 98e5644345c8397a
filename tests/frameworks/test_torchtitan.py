"""torchtitan's own debug model. It has no run on the CPU, so its attentions check each other."""

import json
import math
import re
import shutil

from frameworks.checks import Drills, Resumes, Trains, assert_same, stall_torchdata_loader
from frameworks.recipe import Job, Recipe


def write_tokenizer(folder):
    """A token for each byte, since the debug model has 2048."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({each: n for n, each in enumerate(letters)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer.add_special_tokens(list(special.values()))
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    return folder


class Torchtitan(Recipe):
    framework = "torchtitan"
    step_text = "grad_norm:"

    def command(self, job):
        if job.resume_from:
            shutil.copytree(
                *(self.checkpoint(each, job.save_every) for each in (job.resume_from, job.output))
            )
        return [
            *("torchrun", f"--nproc_per_node={self.ranks}"),
            *("--master-addr=127.0.0.1", f"--master-port={job.port}"),
            *("-m", "torchtitan.train", "--module=llama3", f"--config={self.config}"),
            f"--hf_assets_path={write_tokenizer(job.folder / 'tokenizer')}",
            f"--dump_folder={job.output}",
            f"--dataloader.dataset_path={job.data().parent}",
            f"--dataloader.num_workers={job.loader_workers}",
            *("--training.local_batch_size=1", "--training.seq_len=64"),
            *(f"--training.steps={job.steps}", "--debug.seed=0"),
            *("--checkpoint.enable", f"--checkpoint.interval={job.save_every}"),
            "--parallelism.spmd_backend=partial_dtensor",
            "--metrics.disable_color_printing",
        ]

    def checkpoint(self, output, step):
        return output / "checkpoint" / f"step-{step}"

    stall_loader = staticmethod(stall_torchdata_loader)

    def metrics(self, job, output):
        lines = re.findall(r"step: +(\d+) +loss: +(\S+) +grad_norm: +(\S+)", output)
        return {int(n): {"loss": float(loss), "grad_norm": float(norm)} for n, loss, norm in lines}


class Varlen(Torchtitan):
    config = "llama3_debugmodel_varlen_attn"


class TestFlex(Torchtitan, Drills, Resumes, Trains):
    config = "llama3_debugmodel"

    def test_the_first_loss_is_that_of_a_guess(self, whole):
        assert 0 < whole[1][1]["loss"] - math.log(2048) < 1

    def test_varlen_attention_gives_the_same_losses(self, whole, tmp_path):
        assert_same(
            Varlen().train(Job(tmp_path, whole[0].steps, whole[0].save_every)), whole[1], 1e-3
        )
