"""The optimiser and its learning-rate schedule."""

from torch import nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import get_scheduler

from .settings import OptimizerSettings


def build_optimizer(model: nn.Module, settings: OptimizerSettings) -> Optimizer:
    """No decay falls on biases and norms. Levels are buffers, which no optimiser sees."""
    assert settings.learning_rate is not None
    trainable = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    decayed = {name for name, parameter in trainable if parameter.ndim > 1 and "bias" not in name}
    groups = [
        {"params": [p for name, p in trainable if name in decayed], "weight_decay": settings.weight_decay},
        {"params": [p for name, p in trainable if name not in decayed], "weight_decay": 0.0},
    ]
    if settings.optim == "sgd":
        return SGD(groups, lr=settings.learning_rate, momentum=0.9, foreach=True)
    return AdamW(groups, lr=settings.learning_rate, fused=trainable[0][1].device.type in ("cpu", "cuda"))


def build_schedule(optimizer: Optimizer, settings: OptimizerSettings, steps: int, steps_per_epoch: int) -> LRScheduler:
    warmup = round(settings.warmup_ratio * steps) if settings.warmup_steps is None else settings.warmup_steps
    if settings.lr_scheduler_type != "exponential":
        return get_scheduler(settings.lr_scheduler_type, optimizer, warmup, steps)
    return LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / (warmup + 1)) * settings.lr_decay ** (step // steps_per_epoch)
    )
