"""Tiny models of three blocks that skip tokens, and rows that are long enough for it."""

import timm
import torch

from hf_dropaut.skipping import SkipConfig, attach, scorers_of
from hf_dropaut.skipping.attach import using
from hf_dropaut.skipping.config import KeepRates
from zoo import CLASSES, TEXT, WIDTH, batch_of, build, jitter, logits

CONFIG = SkipConfig(depth=3, blocks=(1, 2), floor=4, share=0.4, is_default=False)
LENGTHS = (20, 13, 3, 17)
_TIMM = {"img_size": 32, "patch_size": 8, "embed_dim": WIDTH, "depth": 3, "num_heads": 2}
_TIMM_MODELS = {
    "timm-vit": ("vit_tiny_patch16_224", {}),
    "timm-mean": ("vit_tiny_patch16_224", {"global_pool": "avg", "class_token": False}),
    "timm-deit": ("deit_tiny_distilled_patch16_224", {}),
}
NAMES = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "vit", "deit", "dinov2", "wrapped-timm-vit"]
NAMES += _TIMM_MODELS


def stock(name, **changes):
    if name in _TIMM_MODELS:
        architecture, options = _TIMM_MODELS[name]
        return jitter(timm.create_model(architecture, num_classes=CLASSES, **_TIMM, **options)).eval()
    if name == "modernbert":
        changes |= {"local_attention": 8, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"}
    depth = {"model_args": _TIMM} if name.startswith("wrapped") else {"num_hidden_layers": 3}
    return jitter(build(name, **{"n_layers": 3} if name == "distilbert" else depth, **changes), 0.1)


def skipping(model, way="merge"):
    scorers = attach(model, CONFIG)
    scorers.weight.normal_()
    scorers.use(KeepRates((600, 300), way))
    return model


def slots_of(model, batch):
    """What each block computes."""
    passes = []
    with using(model, scorers_of(model).rates, passes):
        logits(model, batch)
    return passes[0]


def rows_of(name, lengths=LENGTHS):
    if name not in TEXT:
        return batch_of("timm-vit" if name in _TIMM_MODELS else name)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, 50, mask.shape, generator=torch.Generator().manual_seed(1)) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": torch.arange(len(lengths)) % CLASSES}
