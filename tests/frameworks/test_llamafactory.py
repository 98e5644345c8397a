import json

from programs import run

from frameworks.checks import AllChecks, FollowsCpu, Resumes, Trains
from frameworks.hugging_face import TrainerRecipe


class LlamaFactory(TrainerRecipe):
    framework = "llamafactory"
    cpu_tolerance = 2e-2  # Both jobs compute in bfloat16.

    def command(self, job):
        # PyPI's torchaudio is linked against CUDA. It imports without its extension.
        for library in self.environment.folder.glob("lib/*/site-packages/torchaudio/lib/*.so"):
            library.unlink()
        data = job.data(lambda question, answer: {"instruction": question, "output": answer})
        columns = {"prompt": "instruction", "response": "output", "query": None}
        info = {"sums": {"file_name": data.name, "columns": columns}}
        data.with_name("dataset_info.json").write_text(json.dumps(info))
        options = self.trainer_options(job)
        return [
            *("llamafactory-cli", "train", self.examples / self.config),
            f"model_name_or_path={self.start_from(job)}",
            *(f"dataset_dir={data.parent}", "dataset=sums", "learning_rate=1.0e-2"),
            *(
                f"{name[2:]}={value}"
                for name, value in zip(options[::2], options[1::2], strict=True)
            ),
            *(["use_v1_kernels=false"] if job.device == "cpu" else []),
        ]

    def start_from(self, job):
        return self.model()

    def variables(self, job):
        return {"FORCE_TORCHRUN": 1, "NPROC_PER_NODE": self.ranks, "MASTER_PORT": job.port}


class TestLora(LlamaFactory, FollowsCpu, Resumes, Trains):
    config = "lora.yaml"

    def model(self):
        return self.environment.model()


class TestAscendKernels(LlamaFactory, AllChecks):
    config = "ascend_kernels.yaml"

    def model(self):
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        return self.environment.model("qwen3_moe", head_dim=16, **experts)

    def start_from(self, job):
        # This Trainer saves the experts under other names, and passes over them when it resumes.
        return self.checkpoint(job.resume_from, job.save_every) if job.resume_from else self.model()

    def test_the_experts_do_run_on_the_grouped_product(self):
        """The option silently does nothing on a model or a device that it does not know."""
        program = f"""if True:
            import torch
            from llamafactory.v1.plugins.model_plugins.kernels import interface
            from transformers import AutoModelForCausalLM
            model = AutoModelForCausalLM.from_pretrained({str(self.model())!r}).npu()
            with torch.autograd.profiler.profile() as profile:
                interface.apply_default_kernels(model, True)(torch.tensor([[1, 2]]).npu())
            print(*(event.name for event in profile.function_events))
        """
        python, variables = self.environment.python, self.environment.variables()
        names = run([python, "-c", program], variables, timeout=900).stdout.split()
        assert {"npu::npu_grouped_matmul", "npu::npu_rms_norm", "npu::npu_swiglu"} <= set(names)
