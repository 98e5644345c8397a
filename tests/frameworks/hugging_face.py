"""What the frameworks that build on the transformers Trainer have in common."""

import json

from frameworks.recipe import Recipe


class TrainerRecipe(Recipe):
    step_text = "'loss':"

    def trainer_options(self, job):
        """For a command line that takes `TrainingArguments`."""
        resume = job.resume_from and self.checkpoint(job.resume_from, job.save_every)
        options = {
            "output_dir": job.output,
            "max_steps": job.steps,
            "save_steps": job.save_every,
            "logging_steps": 1,
            "dataloader_num_workers": job.loader_workers,
            **({"resume_from_checkpoint": resume} if resume else {}),
            **({"use_cpu": True, "ddp_backend": "gloo"} if job.device == "cpu" else {}),
        }
        return [part for name, value in options.items() for part in (f"--{name}", value)]

    def checkpoint(self, output, step):
        return output / f"checkpoint-{step}"

    def metrics(self, job, output):
        # The printed ones are rounded, and the stored ones include those from before a resume.
        state = self.checkpoint(job.output, job.steps) / "trainer_state.json"
        steps = [each for each in json.loads(state.read_text())["log_history"] if "loss" in each]
        made = output.count(self.step_text)
        assert made, output
        return {
            each["step"]: {name: each[name] for name in ("loss", "grad_norm")}
            for each in steps[-made:]
        }
