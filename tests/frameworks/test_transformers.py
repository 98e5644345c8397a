from frameworks.checks import AllChecks
from frameworks.environments import EXAMPLES
from frameworks.hugging_face import TrainerRecipe


def script(recipe, job):
    return [
        EXAMPLES / "transformers/train.py",
        *("--model", recipe.environment.model(), "--data", job.data()),
        *("--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2),
        *("--learning_rate", 1e-2),
        *recipe.trainer_options(job),
    ]


class TestTrainer(TrainerRecipe, AllChecks):
    framework = "transformers"

    def command(self, job):
        return [
            *("torchrun", f"--nproc_per_node={self.ranks}"),
            *("--master-addr=127.0.0.1", f"--master-port={job.port}"),
            *script(self, job),
        ]
