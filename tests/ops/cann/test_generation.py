"""Text generation on the double, with the CPU fallback disabled."""

import copy

import pytest
import torch

from ops.cann.workloads import batch_for, build, moved

pytestmark = [pytest.mark.cann_only, pytest.mark.usefixtures("on_the_card")]

MODELS = ["llama", "mixtral", "mixtral-eager", "gpt2", "t5"]
NEW_TOKENS = 5
SAMPLING = {"top_k": 20, "top_p": 0.8, "temperature": 0.7, "repetition_penalty": 1.3}


def generate(model, name, **options):
    # A decoder's prompts are padded on the left.
    batch = batch_for(name, "cpu")
    prompts = {key: batch[key].flip(1) for key in ("input_ids", "attention_mask")}
    return model.eval().generate(
        **moved(prompts, model.device),
        max_new_tokens=NEW_TOKENS,
        min_new_tokens=NEW_TOKENS - 1,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )


def for_generation(name):
    return build(name, **({"output_router_logits": False} if "mixtral" in name else {}))


@pytest.mark.parametrize("name", MODELS)
def test_greedy_generation_follows_the_cpu(name):
    model = for_generation(name)
    found = generate(copy.deepcopy(model).npu(), name, do_sample=False)
    expected = generate(model, name, do_sample=False)
    assert found.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(found.scores, expected.scores, check_device=False)


@pytest.mark.parametrize("name", MODELS)
def test_sampling_draws_from_the_cpus_distribution(name, monkeypatch):
    model = for_generation(name)
    found = generate(copy.deepcopy(model).npu(), name, do_sample=True, **SAMPLING)
    drawn, scores = found.sequences[:, -NEW_TOKENS:].cpu(), torch.stack(found.scores, 1).cpu()
    assert scores.gather(2, drawn[..., None]).isfinite().all(), "an excluded token was drawn"
    assert not drawn.equal(scores.argmax(2)), "only the likeliest tokens were drawn"

    # The CPU would draw other tokens, so it is given the device's.
    columns = iter(drawn.split(1, dim=1))
    monkeypatch.setattr(torch, "multinomial", lambda *_, **__: next(columns))
    expected = generate(model, name, do_sample=True, **SAMPLING)
    torch.testing.assert_close(found.scores, expected.scores, check_device=False)


def test_sampling_in_bf16_follows_the_seed():
    model = build("llama").to("npu", torch.bfloat16)

    def sample(seed):
        torch.manual_seed(seed)
        return generate(model, "llama", do_sample=True, **SAMPLING).sequences.tolist()

    assert sample(1) == sample(1) != sample(2)
