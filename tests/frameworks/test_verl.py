"""verl has no engine for the CPU, so its configurations are compared with each other."""

import contextlib
import json
import tempfile
from pathlib import Path

import torch
from programs import Program, eventually, run
from safetensors.torch import load_file

from frameworks.checks import (
    SAVE_EVERY,
    STEPS,
    Check,
    Drills,
    Resumes,
    Trains,
    assert_same,
    stall_torchdata_loader,
)
from frameworks.recipe import Job, Recipe, chat

_TO_PARQUET = (
    "import sys, pandas; pandas.read_json(sys.argv[1], lines=True).to_parquet(sys.argv[2])"
)
_TRANSFER = Path(__file__).with_name("verl_weight_transfer.py")


class Sft(Recipe):
    framework = "verl"
    step_text = "train/loss:"
    program = ("-m", "verl.trainer.sft_trainer")
    options = ()

    @property
    def model(self):
        return self.environment.model("qwen3", head_dim=8)

    def launcher(self, job):
        address = "--master-addr=127.0.0.1", f"--master-port={job.port}"
        return "torchrun", f"--nproc_per_node={self.ranks}", *address

    def command(self, job):
        data = job.folder / "train.parquet"
        run([self.environment.python, "-c", _TO_PARQUET, job.data(chat), data])
        resume = job.resume_from and self.checkpoint(job.resume_from, job.save_every)
        settings = {
            "model.path": self.model,
            "engine.strategy": "fsdp2",
            "optim.lr": 1e-2,
            "data.train_files": data,
            "data.train_batch_size": 4,
            "data.num_workers": job.loader_workers,
            "trainer.logger": "[console,file]",
            "trainer.default_local_dir": job.output,
            "trainer.total_epochs": job.steps,
            "trainer.total_training_steps": job.steps,
            "trainer.save_freq": job.save_every,
            "trainer.resume_from_path": resume or "null",
        }
        overrides = (f"{name}={value}" for name, value in settings.items())
        return [*self.launcher(job), *self.program, *overrides, *self.options]

    def variables(self, job):
        return {"VERL_FILE_LOGGER_PATH": job.folder / "metrics.jsonl"}

    def metrics(self, job, output):
        rows = map(json.loads, (job.folder / "metrics.jsonl").read_text().splitlines())
        return {
            row["step"]: {name: row["data"][f"train/{name}"] for name in ("loss", "grad_norm")}
            for row in rows
        }

    def checkpoint(self, output, step):
        return output / f"global_step_{step}"


class TestSft(Sft, Drills, Resumes, Trains):
    loader_frame = r"stateful_dataloader\.py.* _try_get_data"

    stall_loader = staticmethod(stall_torchdata_loader)

    def test_sequence_parallelism_and_offloading_keep_the_losses(self, whole, tmp_path):
        self.options = (
            *("engine.ulysses_sequence_parallel_size=2", "model.enable_activation_offload=true"),
            *("engine.param_offload=true", "engine.optimizer_offload=true"),
        )
        assert_same(self.train(Job(tmp_path, STEPS, SAVE_EVERY)), whole[1], 1e-2)


class TestSftOnRay(Sft, Trains):
    """Each rank is an actor that sees one card, as in reinforcement learning."""

    program = ("-m", "verl.trainer.sft_trainer_ray")
    options = ("trainer.n_gpus_per_node=2",)

    def launcher(self, job):
        # Whatever Ray listens on or connects to, it stays inside this namespace.
        only_loopback = "unshare", "--map-root-user", "--net", "sh", "-c"
        return *only_loopback, 'ip link set lo up && exec "$@"', "sh", self.environment.python

    def variables(self, job):
        return super().variables(job) | {
            "HOME": self.home,
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # On any system, this chooses loopback.
            "RAY_OVERRIDE_RESOURCES": json.dumps({"NPU": self.ranks, "CPU": 10 * self.ranks}),
            "RAY_enable_worker_prestart": 0,
            "RAY_prestart_worker_first_driver": 0,
            "RAY_TMPDIR": self.home,
        }

    def train(self, job):
        # A socket's path is limited to 107 bytes, which the job's folder would leave too few of.
        with tempfile.TemporaryDirectory() as self.home:
            # Without this file Ray asks the clouds' metadata services, even with its reports off.
            Path(self.home, "ray_bootstrap_config.yaml").write_text("{}")
            return super().train(job)


class TestWeightTransfer(Sft, Check):
    needs_stand_in = True
    program = (_TRANSFER, "train")
    options = ("checkpoint.save_contents=[model,hf_model]",)

    def test_another_process_gets_each_ranks_weights_before_and_after_training(self, tmp_path):
        job = Job(tmp_path, 2, 2)
        with contextlib.ExitStack() as stack:
            programs = [stack.enter_context(self.start(job))]
            for rank in range(self.ranks):
                command = [self.environment.python, _TRANSFER, "receive", rank, self.model]
                # As under Ray, the receiver sees one card, and so has its own index for it.
                variables = self.environment.variables(stand_in=True)
                variables["ASCEND_RT_VISIBLE_DEVICES"] = rank
                programs.append(stack.enter_context(Program(command, variables, job.folder)))

            def have_ended():
                outcomes = [each.outcome() for each in programs]
                assert not any(each.status for each in outcomes), "\n".join(map(str, outcomes))
                return all(each.status == 0 for each in outcomes)

            eventually(have_ended, "the end of the trainer and the receivers", 1500)
        first = load_file(self.model / "model.safetensors")
        last = load_file(self.checkpoint(job.output, 2) / "huggingface" / "model.safetensors")
        assert not any(torch.equal(first[name], last[name]) for name in first)
        for rank in range(self.ranks):
            for number, expected in enumerate([first, last, last]):
                received = load_file(job.folder / f"rank-{rank}-round-{number}.safetensors")
                torch.testing.assert_close(received, expected, rtol=0, atol=0)
