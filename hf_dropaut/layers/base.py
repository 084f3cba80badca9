"""`AutoDropout`: the state and the control flow that every variant shares."""

import math
import warnings
from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..config import DEFAULT_RATE, DropAutConfig
from ..errors import DropAutError
from . import fast, reference
from .noise import MAX_RATE, sample_kept

MIN_LEVEL_RATE = 0.001  # a steered level stays finite, so that it can come back
PATIENCE = 500  # training passes without steering before the warning


def _logit(rate: float) -> float:
    return math.log(rate / (1 - rate)) if rate > 0 else -128.0  # finite, and its sigmoid is 0 in fp32


class AutoDropout(nn.Module):
    """Dropout at a level that steering can move. On its own this is the "level" or the "fixed" variant.

    Subclasses add an AD network, which decides where the drops go. There are three buffers, always in fp32:
    `level`, the logit of the drop rate; `scale`, the vector applied at inference; and `gate`, which records
    the settings that shape inference, so that a checkpoint cannot be read under different ones.
    """

    has_network = False
    level: Tensor
    scale: Tensor
    gate: Tensor

    def __init__(self, width: int, settings: DropAutConfig, dim: int = -1) -> None:
        super().__init__()
        if not isinstance(width, int) or width < 1:
            raise DropAutError(f"width={width!r}: give the number of features. A drop rate goes in rate=.")
        self.width, self.dim, self.settings = width, dim, settings
        self.paper = settings.mode == "paper"
        self.test_scaling = settings.scaling == "test"
        self.steered = not self.paper and settings.variant != "fixed"
        low, high = settings.rate_range
        self.bounds = (min(low, MAX_RATE), min(high, MAX_RATE))
        self.site: Any = None  # where `patching` put this layer
        self.holds_scale_only = False  # it was added for a scale vector, and drops as the stock model did
        self.patience: int | None = PATIENCE if self.steered else None
        self._scaled: bool | None = None  # whether `scale` differs from 1; None until it has been read
        for name, size in (("level", 1), ("scale", width), ("gate", 3)):
            self.register_buffer(name, torch.empty(size, dtype=torch.float32))
        self.reset_parameters()

    @property
    def level_bounds(self) -> tuple[float, float]:
        low, high = self.bounds
        return _logit(min(max(low, MIN_LEVEL_RATE), high) if self.steered else low), _logit(high)

    @property
    def starting_level(self) -> float:
        rate = 0.5 if self.paper else DEFAULT_RATE if self.settings.rate is None else self.settings.rate
        low, high = self.level_bounds
        return min(max(_logit(rate), low), high)

    @property
    def gates_inference(self) -> bool:
        """Whether inference multiplies by a keep rate that depends on the input."""
        return self.test_scaling and self.has_network

    @property
    def scaled(self) -> bool:
        """Whether a scale vector has been fitted."""
        if self._scaled is None:
            if torch.compiler.is_compiling() or self.scale.is_meta:
                return True
            self._scaled = bool((self.scale != 1).any())
        return self._scaled

    def set_scale(self, vector: Tensor | None) -> None:
        """Store a scale vector, or the uniform one for None."""
        with torch.no_grad():
            self.scale.fill_(1) if vector is None else self.scale.copy_(vector)
        self._scaled = False if vector is None else None

    @torch.no_grad()
    def reset_parameters(self, names: Collection[str] | None = None) -> None:
        """Initialise the named tensors, or all of them."""
        buffers = {"level": self.starting_level, "scale": 1.0, "gate": self._gate()}
        for name, value in buffers.items():
            if names is None or name in names:
                self.get_buffer(name).copy_(torch.tensor(value, dtype=torch.float32, device="cpu"))
        for name, parameter in self.named_parameters():
            # With test scaling the paper gives its AD network no gradient. DDP would wait for one.
            parameter.requires_grad_(not (self.paper and self.test_scaling))
            if names is not None and name not in names:
                continue
            if name == "hidden_weight" or (name == "weight" and self.paper):
                bound = math.sqrt(6 / sum(parameter.shape))  # Glorot
                parameter.uniform_(-bound, bound)
            elif name == "hidden_bias" and not self.paper and len(parameter) < 4:
                parameter.fill_(1)  # so few ReLUs could all start dead, and would never learn
            else:
                parameter.zero_()
        self._scaled = None

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self._note_training()
        elif not self.gates_inference:
            return self.apply_scale(x, self.scale) if self.scaled else x
        features_last = self._features_last(x) if self.has_network else x
        y = self._drop(features_last) if self.training else self._gated(features_last)
        if self.has_network and self.dim not in (-1, x.ndim - 1):
            y = torch.empty_like(x).copy_(y.movedim(-1, self.dim))  # in the input's memory layout
        return y if self.training or not self.scaled else self.apply_scale(y, self.scale)

    def drop_rate(self, x: Tensor) -> Tensor:
        """The drop rate of every element of `x`."""
        return self._rate(self._features_last(x)).expand(x.movedim(self.dim, -1).shape).movedim(-1, self.dim)

    def apply_scale(self, x: Tensor, vector: Tensor) -> Tensor:
        return (self._features_last(x) * vector).to(x.dtype).movedim(-1, self.dim)

    def _features_last(self, x: Tensor) -> Tensor:
        if x.shape[self.dim] != self.width:
            raise DropAutError(
                f"This layer has width {self.width}, but axis {self.dim} of its input {tuple(x.shape)} does not. "
                "Set width and dim to the size and the position of the feature axis."
            )
        return x.movedim(self.dim, -1)

    def _rate(self, x: Tensor) -> Tensor:
        if self.paper:
            return self._paper_rate(x).clamp(*self.bounds)  # eq. 8 and 12
        return reference.rate_of(self._logit(x), self.bounds)

    def _level_keep(self) -> Tensor:
        return 1 - reference.rate_of(self.level, self.bounds)

    def _gated(self, x: Tensor) -> Tensor:
        keep = 1 - self._rate(x)  # eq. 10
        return (x * (keep if self.paper else keep / self._level_keep())).to(x.dtype)

    def _drop(self, x: Tensor) -> Tensor:
        if self.paper:
            rate = self._rate(x)
            y = x * sample_kept(x.shape, rate)  # eq. 3, 4 and 13
            return y if self.test_scaling else (y / (1 - rate)).to(x.dtype)  # eq. 6
        if self.gates_inference or torch.compiler.is_compiling():
            return self._reference_drop(x)
        return self._fast_drop(x.reshape(-1, x.shape[-1])).view(x.shape)

    def _reference_drop(self, x: Tensor) -> Tensor:
        return reference.drop(x, self._logit(x), self.bounds, self._level_keep() if self.test_scaling else None)

    def _fast_drop(self, x: Tensor) -> Tensor:
        return fast.TokenDropout.apply(x, None, None, self.level, self.bounds)

    def _logit(self, x: Tensor) -> Tensor:
        return self.level

    def _paper_rate(self, x: Tensor) -> Tensor:
        raise NotImplementedError("Paper mode needs an AD network.")

    def _note_training(self) -> None:
        """Discard a scale vector that training is about to outdate, and notice a level that nobody steers."""
        if not torch.is_grad_enabled():
            return
        if torch.compiler.is_compiling():
            if self.scaled:
                self.scale.fill_(1)
            return
        if self.scaled:
            self.set_scale(None)
            warnings.warn(
                "Training has resumed, so the scale vectors were reset to uniform. Run fit_scale_vectors afterwards.",
                stacklevel=2,
            )
        if self.patience is not None:
            self.patience -= 1
            if self.patience <= 0:
                self.patience = None
                warnings.warn(
                    "Dropout levels are not being steered, so they stay at their starting rate. Add DropAutCallback "
                    "to your Trainer, call RateSteering.update in your loop, or choose variant='fixed'.",
                    stacklevel=2,
                )

    def _gate(self) -> list[float]:
        return [1.0 + self.paper, *self.bounds] if self.gates_inference else [0.0, 0.0, 0.0]

    def check_gate(self, gate: Tensor) -> None:
        """Refuse a `gate` buffer that was saved under settings which predict differently."""
        kind, low, high = saved = gate.tolist()
        # The tolerance admits a checkpoint that was cast to bf16.
        if not all(math.isclose(a, b, rel_tol=0.005) for a, b in zip(saved, self._gate(), strict=True)):
            mode = "paper" if kind == 2 else "steered"
            used = f"scaling='test', mode={mode!r}, constraint=({low:.3g}, {high:.3g})" if kind else "scaling='train'"
            raise DropAutError(f"The checkpoint was saved with {used}. Patch with those settings to load it.")

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if prefix + "gate" in state_dict:
            self.check_gate(state_dict[prefix + "gate"])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._scaled = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to any device, but not to another dtype: bf16 would lose small steering steps."""
        buffers = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, before in buffers.items():
            if (after := self.get_buffer(name)).dtype != before.dtype:
                setattr(self, name, before.to(after.device))
        return self

    def extra_repr(self) -> str:
        settings = self.settings
        shown: dict[str, object] = {} if self.has_network else {"variant": settings.variant}
        if not (self.paper or self.level.is_meta):
            shown["rate"] = round(float(self.level.sigmoid()), 4)
        shown |= {"constraint": settings.rate_range, "mode": settings.mode, "scaling": settings.scaling}
        if self.dim != -1:
            shown["dim"] = self.dim
        return ", ".join([str(self.width), *(f"{name}={value!r}" for name, value in shown.items())])
