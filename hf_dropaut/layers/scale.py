"""The scale vector of "Dropout Inference with Non-Uniform Weight Scaling" (Yang and Jain).

A vector suits the weights that it was fitted to. The first training pass takes a sample of the model's weights, and
whatever reads the vector afterwards compares them with it. Version counters would miss fused optimisers.
"""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn


class _ModelRef:
    """A weak reference that follows a copy of the whole model. A copy of one layer still refers to the original."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.ref = None if model is None else weakref.ref(model)

    def get(self) -> nn.Module | None:
        return None if self.ref is None else self.ref()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ModelRef":
        return _ModelRef(memo.get(id(self.get()), self.get()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModelRef, (self.get(),)


def _sample_weights(model: nn.Module, device: torch.device) -> Tensor:
    """Return the first row and column of each weight, which any dense update or updated embedding reaches."""
    parts = [torch.zeros(0, device=device)]
    for parameter in model.parameters():
        weight = parameter.to_local() if hasattr(parameter, "to_local") else parameter  # a shard under FSDP2
        if weight.is_floating_point() and weight.numel() and not weight.is_meta:
            matrix = weight.detach().flatten(1) if weight.ndim > 1 else weight.detach().view(1, -1)
            parts += [matrix[0].to(device, torch.float32), matrix[:, 0].to(device, torch.float32)]
    return torch.cat(parts)


class ScaleVector(nn.Module):
    """A base class for a module with the buffer `scale`, by which inference multiplies each feature."""

    scale: Tensor
    _scaled: bool | None = None  # None until `scale` has been read, which waits for the device
    _was_given = False  # whether a vector was fitted or loaded. Compiled code goes by this, since reading leaves it be.
    _model = _ModelRef()
    _sample: Tensor | None = None

    @property
    def scaled(self) -> bool:
        """Whether a scale vector has been fitted to the present weights."""
        if torch.compiler.is_compiling() or self.scale.is_meta:
            return self._scaled is not False
        self.discard_outdated_scale()
        if self._scaled is None:
            self._scaled = bool((self.scale != 1).any())
        return self._scaled

    def set_scale(self, vector: Tensor | None) -> None:
        """Store a scale vector for the present weights, or the uniform one for None."""
        with torch.no_grad():
            self.scale.fill_(1) if vector is None else self.scale.copy_(vector)
        self._note_new_scale(vector)

    def belong_to(self, model: nn.Module) -> None:
        """Name the model whose weights the vector depends on."""
        if self._model.get() is not model:
            self.discard_outdated_scale()
            self._model, self._sample = _ModelRef(model), None

    def discard_outdated_scale(self) -> None:
        if self._sample is not None and not self._has_same_weights():
            self._discard()

    def _note_new_scale(self, vector: Tensor | None) -> None:
        self._was_given = vector is not None and not vector.is_meta and bool((vector != 1).any())
        self._scaled = self._was_given if vector is None or self._was_given else None
        self._sample = None

    def _inference_scale(self) -> Tensor:
        """Compiled code cannot discard a vector without a graph break, so it passes over an outdated one."""
        if torch.compiler.is_compiling() and self._sample is not None:
            return torch.where(self._has_same_weights(), self.scale, 1)
        return self.scale

    def _before_training(self, x: Tensor) -> None:
        is_compiling = torch.compiler.is_compiling()
        if not (self._was_given if is_compiling else self.scaled) or self._sample is not None:
            return
        if (model := self._model.get()) is not None:
            self._sample = _sample_weights(model, self.scale.device)
        elif is_compiling:  # a layer placed by hand cannot see the weights, so any gradient counts as a change
            self.scale.fill_(1)
        elif x.requires_grad:
            x.register_hook(lambda _: self._discard() if self.scaled else None)
        else:
            self._discard()

    def _has_same_weights(self) -> Tensor:
        """Rounding to half precision is no change."""
        assert self._sample is not None
        before, model = self._sample, self._model.get()
        now = before[:0] if model is None else _sample_weights(model, before.device)
        if now.shape != before.shape:
            return before.new_zeros((), dtype=torch.bool)
        return (now == before).all() | (now == before.bfloat16()).all() | (now == before.half()).all()

    def _discard(self) -> None:
        self.set_scale(None)
        warnings.warn(
            "The weights have changed, so the scale vectors were reset to uniform. Run fit_scale_vectors again.",
            stacklevel=2,
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with no sample, so that it can be exported, which changes its weights."""
        self.discard_outdated_scale()
        return super().__getstate__() | {"_sample": None}
