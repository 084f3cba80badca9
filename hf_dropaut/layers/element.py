"""`AutoDropout`: element dropout at a site of known width, which can hold a scale vector and an AD network."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..errors import DropAutError
from . import paper, reference
from .config import DropAutConfig
from .kinds import ELEMENT
from .level import LevelDropout
from .scale import ScaleVector

HAND_PLACED_RATE = 0.1  # a layer that is placed by hand has no model to take its rate from
STORED_FLOOR = 0.01  # the default lower bound that stamps of formats 1 to 3 hold
# This buffer records the settings that shape inference, so that a checkpoint cannot be read under different ones.
# Its name is part of the saved format: PEFT refuses an adapter that lacks any of a layer's keys.
INFERENCE_STAMP = "gate"


class AutoDropout(LevelDropout, ScaleVector):
    """On its own this is the "level" or the "fixed" variant. Subclasses add an AD network, which places the drops."""

    has_network = False

    def __init__(self, width: int, settings: DropAutConfig, dim: int = -1) -> None:
        if not isinstance(width, int) or width < 1:
            raise DropAutError(f"width={width!r}: give the number of features. A drop rate goes in rate=.")
        is_paper = settings.mode == "paper"
        rate = HAND_PLACED_RATE if settings.rate is None else settings.rate
        starting_rate = paper.STARTING_RATE if is_paper else rate
        super().__init__(ELEMENT, starting_rate, settings.rate_range, steered=settings.is_steered)
        self.width = width
        self.dim = dim
        self.settings = settings
        self.own_rate = settings.rate or 0.0
        self.paper = is_paper
        self.test_scaling = settings.scaling == "test"
        self.register_buffer("scale", torch.ones(width, dtype=torch.float32))
        self.register_buffer(INFERENCE_STAMP, torch.tensor(self._stamp(), dtype=torch.float32))
        self.register_load_state_dict_pre_hook(_before_loading)
        self.register_state_dict_pre_hook(_before_saving)

    @property
    def adapts_at_inference(self) -> bool:
        """Whether inference multiplies by a keep rate that depends on the input."""
        return self.test_scaling and self.has_network

    def reset_parameters(self, names: Collection[str] | None = None) -> None:
        super().reset_parameters(names)
        for name, value in (("scale", 1.0), (INFERENCE_STAMP, self._stamp())):
            if names is None or name in names:
                self.get_buffer(name).copy_(torch.tensor(value, dtype=torch.float32, device="cpu"))
        self._note_new_scale(self.scale)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            y = self._infer(x)
            return self.apply_scale(y, self._inference_scale()) if self.scaled else y
        if torch.is_grad_enabled():
            self._before_training(x)
            self.remind_to_steer()
        return self._drop(x)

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
        return reference.rate_of(self.level, self.bounds)

    def _infer(self, x: Tensor) -> Tensor:
        return x

    def _stamp(self) -> list[float]:
        return [1.0 + self.paper, *self.bounds] if self.adapts_at_inference else [0.0, 0.0, 0.0]

    def accept_stamp(self, stamp: Tensor) -> None:
        """Refuse a stamp that was saved under settings which predict differently. A default floor is taken over."""
        mode, low, high = saved = stamp.tolist()
        tolerance = 0.005  # which admits a checkpoint that was cast to bf16
        has_default_range = self.steered and self.settings.constraint is None
        if self.adapts_at_inference and has_default_range and low <= STORED_FLOOR * (1 + tolerance):
            self.bounds = (low, self.bounds[1])
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(saved, self._stamp(), strict=True)):
            name = "paper" if mode == 2 else "steered"
            used = f"scaling='test', mode={name!r}, constraint=({low:.3g}, {high:.3g})" if mode else "scaling='train'"
            raise DropAutError(f"The checkpoint was saved with {used}. Patch with those settings to load it.")

    def extra_repr(self) -> str:
        settings = self.settings
        shown: dict[str, object] = {} if self.has_network else {"variant": settings.variant}
        if not (self.paper or self.level.is_meta):
            shown["rate"] = round(self.rate, 4)
        shown |= {"constraint": settings.rate_range, "mode": settings.mode, "scaling": settings.scaling}
        if self.dim != -1:
            shown["dim"] = self.dim
        return ", ".join([str(self.width), *(f"{name}={value!r}" for name, value in shown.items())])


def _before_loading(layer: AutoDropout, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if prefix + INFERENCE_STAMP in state_dict:
        layer.accept_stamp(state_dict[prefix + INFERENCE_STAMP])
    if prefix + "scale" in state_dict:
        layer._note_new_scale(state_dict[prefix + "scale"])


def _before_saving(layer: AutoDropout, *_: Any) -> None:
    layer.discard_outdated_scale()
