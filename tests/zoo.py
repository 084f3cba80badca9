"""A tiny model and a batch for every supported architecture."""

import timm
import torch
from transformers import AutoConfig, AutoModelForImageClassification, AutoModelForSequenceClassification

import hf_dropaut as hd
from hf_dropaut.batches import logits_of, run
from hf_dropaut.layers import named_layers

WIDTH, CLASSES = 32, 3
_ENCODER = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_PATCHES = {"image_size": 32, "patch_size": 8}
_TIMM = {
    "timm-vit": (
        "vit_tiny_patch16_224",
        {"img_size": 32, "patch_size": 8, "embed_dim": WIDTH, "depth": 2, "num_heads": 2},
    ),
    "timm-resnet": ("resnet18", {"layers": (1, 1, 1, 1), "channels": (32, 32, 32, 32), "zero_init_last": False}),
    "timm-convnext": ("convnext_tiny", {"depths": (1, 1, 1, 1), "dims": (32, 32, 48, 48), "ls_init_value": 1.0}),
    "timm-convnext-nchw": ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (32, 32, 48, 48), "ls_init_value": 1.0}),
}
TEXT = {
    "bert": _ENCODER | _TOKENS,
    "roberta": _ENCODER | _TOKENS,
    "xlm-roberta": _ENCODER | _TOKENS,
    "distilbert": {"dim": WIDTH, "n_layers": 2, "n_heads": 2, "hidden_dim": 48} | _TOKENS,
    "deberta-v2": _ENCODER | _TOKENS | {"pooler_hidden_size": WIDTH, "relative_attention": True},
    "modernbert": _ENCODER | _TOKENS | {"cls_token_id": 1, "sep_token_id": 2},
    "gpt2": {"n_embd": WIDTH, "n_layer": 2, "n_head": 2} | _TOKENS,
    "t5": {"d_model": WIDTH, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    | _TOKENS,
    "paper_encoder": _ENCODER | {"vocab_size": 50},
    "electra": _ENCODER | _TOKENS | {"embedding_size": 16},  # has no table row
}
IMAGES = {
    "vit": _ENCODER | _PATCHES,
    "deit": _ENCODER | _PATCHES,
    "dinov2": {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2} | _PATCHES,
    "swin": {"image_size": 32, "embed_dim": WIDTH, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    "paper_mlp": {"image_size": 32, "hidden_size": WIDTH, "num_hidden_layers": 5},
    "paper_simplenet": {"image_size": 32},
    "paper_resnet": {"hidden_sizes": [WIDTH] * 4},
    "paper_sl_vit": _ENCODER | _PATCHES,
}
WRAPPED = {f"wrapped-{name}": {"architecture": kind, "model_args": args} for name, (kind, args) in _TIMM.items()}
TRANSFORMERS = [*TEXT, *IMAGES, *WRAPPED]
ARCHITECTURES = [*TRANSFORMERS, *_TIMM]


def config_of(name, **changes):
    fields = (TEXT | IMAGES | WRAPPED)[name] | {"num_labels": CLASSES, "architectures": []} | changes
    return AutoConfig.for_model("timm_wrapper" if name in WRAPPED else name, **fields)


def auto_class_of(name):
    return AutoModelForSequenceClassification if name in TEXT else AutoModelForImageClassification


def build(name, auto=None, **changes):
    """In eval mode, with no weight left at a value such as 0 or 1 that would hide a mistake."""
    if name in _TIMM:
        model = timm.create_model(_TIMM[name][0], num_classes=CLASSES, **_TIMM[name][1])
    else:
        model = (auto or auto_class_of(name)).from_config(config_of(name, **changes))
    return jitter(model, 0.005 if name == "paper_simplenet" else 0.05).eval()  # more would blow up its logits


def batch_of(name, size=4):
    generator = torch.Generator().manual_seed(1)
    labels = torch.arange(size) % CLASSES
    if name not in TEXT:
        pixels = torch.randn(size, 3, 32, 32, generator=generator)
        return (pixels, labels) if name in _TIMM else {"pixel_values": pixels, "labels": labels}
    ids = torch.randint(3, 50, (size, 7), generator=generator)
    ids[1:, -1] = 2
    ids[0, 4:] = torch.tensor([2, 0, 0])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


@torch.no_grad()
def jitter(module, amount=0.05):
    for parameter in module.parameters():
        parameter.add_(amount * torch.randn_like(parameter))
    return module


@torch.no_grad()
def as_if_trained(model, *, vectors=True):
    """Give every site its own level, AD weights and scale vector."""
    for layer in named_layers(model).values():
        layer.set_rate(layer.rate or 0.1)
        jitter(layer).level.add_(torch.rand(1) / 2)
        if vectors:
            layer.set_scale(0.5 + torch.rand(layer.width))
    return model


@torch.no_grad()
def logits(model, batch):
    return logits_of(run(model, batch)[0])


def assert_same_logits(first, second, batch):
    """Up to the last bits: even a stock model's depend on how its loaded weights are aligned in memory."""
    torch.testing.assert_close(logits(first, batch), logits(second, batch), rtol=0, atol=1e-6)


def loss_of(model, batch):
    output, labels = run(model, batch)
    return torch.nn.functional.cross_entropy(logits_of(output), labels)


def element_rates(model):
    return {name: layer.rate for name, layer in named_layers(model).items()}


def parameter_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def set_strength(model, strength):
    """Leave a patched model's layers at this strength."""
    hd.steer(model, total_steps=1, schedule=[hd.Reading(0, 0.0, 0.0, strength=strength)]).close()
    return model
