"""transformers and accelerate, as their users start them. The model comes from the hub."""

import json
import sys

import pytest
import torch
from programs import CHECKOUT, free_port, run, torchrun

from multiproc.harness import run_ranks

pytestmark = pytest.mark.slow

CLIENTS = CHECKOUT / "tests/multiproc/clients"
MODEL = "distilbert/distilgpt2"


def test_generate_gives_the_tokens_of_the_cpu():
    def body(me):
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        prompts = tokenizer(
            ["The cluster", "When a job fails, it"], padding=True, return_tensors="pt"
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        results = {}
        for device in ("cpu", "npu"):
            model.to(device), prompts.to(device)
            outputs = [model.generate(**prompts, max_new_tokens=6, num_beams=n) for n in (1, 2)]
            results[outputs[0].device.type] = torch.cat(outputs).tolist()
        return results

    (results,) = run_ranks(body, 1, init=False)
    assert results["npu"] == results["cpu"]


@pytest.mark.parametrize(
    ("name", "dtype", "steps"),
    [
        ("defaults", "torch.float32", 2),
        pytest.param("bf16", "torch.bfloat16", 3, marks=pytest.mark.long),
    ],
)
def test_trainer_fine_tunes_on_two_ranks_and_resumes_to_the_same_loss(tmp_path, name, dtype, steps):
    run(torchrun(2, CLIENTS / "trainer.py", name, steps), cwd=tmp_path, timeout=550)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for rank, (whole, resumed) in enumerate(ranks):
        assert whole == resumed
        assert whole["setup"] == [f"npu:{rank}", "hccl", dtype]
        assert len(whole["losses"]) == steps and whole["losses"][-1] < whole["losses"][0]
        assert whole["weight"] == ranks[0][0]["weight"]


def test_accelerate_launches_with_fsdp2():
    command = [
        *(sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2"),
        *("--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"),
        *("--use_fsdp", "--fsdp_version=2", "--fsdp_reshard_after_forward=true"),
        *(
            "--fsdp_auto_wrap_policy=TRANSFORMER_BASED_WRAP",
            "--fsdp_transformer_layer_cls_to_wrap=Block",
        ),
    ]
    report = json.loads(run([*command, CLIENTS / "accelerated.py"]).stdout.splitlines()[-1])
    assert report["setup"] == ["npu:0", "hccl", [4, 8]]
    assert report["losses"] == pytest.approx(report["expected"], rel=1e-4)
