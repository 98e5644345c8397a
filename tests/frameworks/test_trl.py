from frameworks.checks import SAVE_EVERY, STEPS, Drills, Resumes, Trains, assert_same
from frameworks.hugging_face import TrainerRecipe
from frameworks.recipe import Job, chat


class Sft(TrainerRecipe):
    framework = "trl"
    options = ()

    def launcher(self, job):
        options = ["--nproc_per_node", self.ranks, "--master_addr", "127.0.0.1"]
        options += ["--master_port", job.port]
        if job.device == "cpu":  # `trl` itself would act on --ddp_backend, before it starts ranks.
            return ["torchrun", *options, "-m", "trl.scripts.sft"]
        return ["trl", "sft", *options]

    def command(self, job):
        return [
            *self.launcher(job),
            *("--config", self.examples / "sft.yaml"),
            *("--model_name_or_path", self.environment.model()),
            *("--dataset_name", job.data(chat).parent, "--learning_rate", 1e-2),
            *self.trainer_options(job),
            *self.options,
        ]


class TestDdp(Sft, Drills, Resumes, Trains):
    def test_follows_the_losses_of_the_cpu(self, whole, tmp_path):
        # Loosely, and without the gradient norms: LoRA's dropout draws other numbers there.
        on_cpu = self.train(Job(tmp_path, STEPS, SAVE_EVERY, device="cpu"))
        losses = [
            {step: values["loss"] for step, values in metrics.items()}
            for metrics in (whole[1], on_cpu)
        ]
        assert_same(*losses, 2e-3)

    def test_activation_offloading_changes_no_loss(self, whole, tmp_path):
        self.options = ("--activation_offloading", True)
        assert_same(self.train(Job(tmp_path, STEPS, SAVE_EVERY)), whole[1], 0)


class TestFsdp2(Sft, Resumes, Trains):
    def launcher(self, job):
        return [
            *("accelerate", "launch", "--config_file", self.examples / "fsdp2.yaml"),
            *("--main_process_ip", "127.0.0.1", "--main_process_port", job.port),
            *("-m", "trl.scripts.sft"),
        ]
