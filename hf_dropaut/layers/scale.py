"""The scale vector of "Dropout Inference with Non-Uniform Weight Scaling" (Yang and Jain)."""

import warnings

import torch
from torch import Tensor


class ScaleVector:
    """A mixin for a module with the buffer `scale`, by which inference multiplies each feature."""

    scale: Tensor
    _scaled: bool | None = None  # None until `scale` has been read, which waits for the device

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

    def discard_scale(self) -> None:
        """Training outdates a vector, which was fitted to the weights as they were."""
        if self.scaled and torch.compiler.is_compiling():
            self.scale.fill_(1)
        elif self.scaled:
            self.set_scale(None)
            warnings.warn(
                "Training has resumed, so the scale vectors were reset to uniform. Run fit_scale_vectors afterwards.",
                stacklevel=2,
            )
