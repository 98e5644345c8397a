"""Tiny models of the common kinds, their batches, and a step of training.

Huawei's package runs these too, so nothing here may import ours or the suite's other modules.

    model, batch = build("bert").to("npu"), batch_for("bert", "npu")
    optimizer = OPTIMIZERS["fused AdamW"](model.parameters())
    loss, norm = train_step(model, batch, optimizer, torch.amp.GradScaler("npu", enabled=False))
"""

from functools import partial

import torch
import transformers

VOCABULARY, CLASSES = 61, 5
MAX_NORM = 0.25

_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _llama(**options):
    config = transformers.LlamaConfig(num_key_value_heads=2, **_LAYERS, **_TOKENS, **options)
    return transformers.LlamaForCausalLM(config)


def _mixtral(**options):
    # With the router's logits, the loss includes the one that balances the experts.
    options = {"num_local_experts": 4, "output_router_logits": True, **options}
    config = transformers.MixtralConfig(num_key_value_heads=2, **_LAYERS, **_TOKENS, **options)
    return transformers.MixtralForCausalLM(config)


def _bert(**options):
    config = transformers.BertConfig(max_position_embeddings=32, **_LAYERS, **_TOKENS, **options)
    return transformers.BertForMaskedLM(config)


def _gpt2(**options):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **_TOKENS, **options))


def _t5(**options):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    # Few buckets, so that 12 tokens reach those that grow with the logarithm of the distance.
    buckets = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    config = transformers.T5Config(
        decoder_start_token_id=0, **sizes, **buckets, **_TOKENS, **options
    )
    return transformers.T5ForConditionalGeneration(config)


def _vit(**options):
    sizes = {"image_size": 16, "patch_size": 4, "num_labels": CLASSES}
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(**sizes, **_LAYERS, **options)
    )


def _resnet(**options):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": CLASSES}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, **options))


class _Diffusion(torch.nn.Module):
    """A U-Net that learns to tell the noise in an image, and returns its loss as the others do."""

    def __init__(self, **options):
        import diffusers  # Takes seconds, which the other models need not wait for.

        super().__init__()
        self.scheduler = diffusers.DDPMScheduler()
        self.unet = diffusers.UNet2DModel(
            sample_size=8,
            block_out_channels=(8, 16),
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=4,
            **options,
        )

    def forward(self, images, noise, timesteps):
        guess = self.unet(self.scheduler.add_noise(images, noise, timesteps), timesteps).sample
        return {"loss": torch.nn.functional.mse_loss(guess.float(), noise.float())}


def _seeded():
    return torch.Generator().manual_seed(1)


def _text(device, dtype, padded=True):
    tokens = torch.randint(3, VOCABULARY, (4, 12), generator=_seeded())
    if not padded:
        return {"input_ids": tokens, "labels": tokens}
    mask = torch.arange(12) < torch.tensor([[12], [9], [5], [12]])
    return {
        "input_ids": tokens * mask,
        "attention_mask": mask.long(),
        "labels": tokens.masked_fill(~mask, -100),
    }


def _labelled_images(device, dtype):
    images = torch.randn(4, 3, 16, 16, generator=_seeded())
    return {"pixel_values": images.to(dtype), "labels": torch.tensor([3, 0, 4, 1])}


def _images_and_noise(device, dtype):
    images = torch.randn(2, 3, 8, 8, generator=_seeded()).to(device, dtype)
    timesteps = torch.randint(1000, (len(images),), device=device)
    return {"images": images, "noise": torch.randn_like(images), "timesteps": timesteps}


# For each: its model, its batch, and the options that turn off the dropout it has by default.
WORKLOADS = {
    "llama": (_llama, _text, ()),
    "mixtral": (_mixtral, _text, ()),
    "mixtral-eager": (partial(_mixtral, experts_implementation="eager"), _text, ()),
    "bert": (_bert, _text, ("hidden_dropout_prob", "attention_probs_dropout_prob")),
    "gpt2": (_gpt2, _text, ("resid_pdrop", "embd_pdrop", "attn_pdrop")),
    "t5": (_t5, _text, ("dropout_rate",)),
    "vit": (_vit, _labelled_images, ()),
    "resnet": (_resnet, _labelled_images, ()),
    "unet": (_Diffusion, _images_and_noise, ()),
}
WITH_DROPOUT = [name for name, (_, _, dropouts) in WORKLOADS.items() if dropouts]

_ADAM = {"lr": 2e-3, "weight_decay": 0.01}
_SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
OPTIMIZERS = {
    "plain AdamW": partial(torch.optim.AdamW, foreach=False, **_ADAM),
    "foreach AdamW": partial(torch.optim.AdamW, foreach=True, **_ADAM),
    "fused AdamW": partial(torch.optim.AdamW, fused=True, **_ADAM),
    "fused Adam": partial(torch.optim.Adam, fused=True, **_ADAM),
    "foreach SGD": partial(torch.optim.SGD, foreach=True, **_SGD),
    "fused SGD": partial(torch.optim.SGD, fused=True, **_SGD),
}


def build(name, *, dropout=False, **options):
    """The model, with the same weights each time. `options` go to its configuration."""
    make, _, dropouts = WORKLOADS[name]
    torch.manual_seed(0)
    return make(**dict.fromkeys(() if dropout else dropouts, 0.0), **options).train()


def batch_for(name, device, dtype=torch.float32, **options):
    """The model's arguments on `device`, with images in `dtype`. Text takes `padded=False`.

    The U-Net's noise and timesteps are drawn there, so two devices get the same only by `moved`.
    """
    return moved(WORKLOADS[name][1](device, dtype, **options), device)


def moved(batch, device):
    return {name: each.to(device) for name, each in batch.items()}


def train_step(model, batch, optimizer, scaler, autocast=None):
    """The loss and the gradients' norm before clipping, as tensors, so that it adds no wait."""
    device = next(iter(batch.values())).device
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        loss = model(**batch)["loss"]
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return loss.detach(), norm
