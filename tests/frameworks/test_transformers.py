from frameworks.checks import AllChecks
from frameworks.hugging_face import TrainerRecipe


class TestTrainer(TrainerRecipe, AllChecks):
    framework = "transformers"

    def command(self, job):
        return [
            *("torchrun", f"--nproc_per_node={self.ranks}"),
            *("--master-addr=127.0.0.1", f"--master-port={job.port}"),
            *(
                self.examples / "train.py",
                "--model",
                self.environment.model(),
                "--data",
                job.data(),
            ),
            *("--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2),
            *("--learning_rate", 1e-2),
            *self.trainer_options(job),
        ]
