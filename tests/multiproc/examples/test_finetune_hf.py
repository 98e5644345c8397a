"""The Hugging Face example follows a one-process CPU run."""

import json
import sys

import pytest
import torch
from programs import CHECKOUT, run, torchrun
from safetensors.torch import load_file

from multiproc.examples.running import run_example_on_ranks
from multiproc.harness import preloading, run_ranks

pytestmark = pytest.mark.slow

EXAMPLE = CHECKOUT / "examples" / "finetune_hf.py"


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")

    def create(me):
        import tokenizers
        import transformers

        words = tokenizers.Tokenizer(tokenizers.models.BPE())
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        words.train([str(CHECKOUT / "LICENSE")], tokenizers.trainers.BpeTrainer(vocab_size=201))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        config = transformers.LlamaConfig(
            vocab_size=201,
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            tie_word_embeddings=True,
        )
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)

    with preloading("transformers.models.llama.modeling_llama"):
        run_ranks(create, 1, init=False)
        yield folder


def losses_in(report):
    return json.loads(report.read_text())["losses"]


def test_a_tiny_llama(tiny_llama, tmp_path):
    def tune(name, ranks, *options):
        report, output = tmp_path / f"{name}.json", tmp_path / name
        common = [f"--model={tiny_llama}", "--steps=4", "--seq-len=16", "--lr=3e-3"]
        common += [f"--report={report}", f"--output={output}"]
        printed = run_example_on_ranks(EXAMPLE, ranks, *common, *options)[0]
        return losses_in(report), load_file(output / "model.safetensors"), printed

    expected_losses, expected_weights, _ = tune("cpu", 0, "--device=cpu")
    start = load_file(tiny_llama / "model.safetensors")
    assert all((expected_weights[name] - start[name]).abs().max() > 1e-3 for name in start)
    for ranks, ways in ((4, 2), (3, 3)):
        losses, weights, printed = tune(f"tp{ways}", ranks, f"--tp={ways}")
        assert losses == pytest.approx(expected_losses, abs=1e-5, rel=0)
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-4)
        assert ("self_attn stays whole" in printed) == (ways == 3)
        assert "mlp stays whole" not in printed


@pytest.mark.parametrize(
    ("content", "option", "complaint"),
    [
        ("Work".encode("utf-16"), "--steps=1", "as UTF-8 text"),
        (b"", "--steps=1", "has 0 tokens, fewer than --seq-len 64"),
        (b"", "--tp=2", "must divide the number of ranks"),
        (b"", f"--output={CHECKOUT}", "must be a new or empty folder"),
    ],
    ids=["encoding", "empty", "tp", "output"],
)
def test_bad_input(tiny_llama, tmp_path, content, option, complaint):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(AssertionError, match=complaint):
        run_example_on_ranks(EXAMPLE, 0, f"--model={tiny_llama}", f"--text={tmp_path}/text", option)


@pytest.mark.long
def test_the_default_model_from_the_hub(tmp_path):
    split, plain = tmp_path / "npu.json", tmp_path / "cpu.json"
    options = ["--steps=3", "--seq-len=32", "--batch-size=2"]
    run([sys.executable, EXAMPLE, *options, "--device=cpu", f"--report={plain}"])
    run(torchrun(6, EXAMPLE, *options, "--tp=3", f"--report={split}"))
    assert losses_in(split) == pytest.approx(losses_in(plain), abs=1e-3, rel=0)
