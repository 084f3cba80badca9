"""Dropout that lives in hooks alone, so that the model's modules, tensors and config stay as they are."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..layers import LevelDropout
from ..layers.kinds import PATH
from .hooks import keep_grid_if_asked, on_input, on_output
from .modules import lookup, nearest_parameter
from .site import Site, plain_layer

_ROWS = "dropaut_rows"  # kept on a branch between its two hooks, so that each replica of it has its own


class SiteHook:
    """Runs a layer while its host is in training mode."""

    def __init__(self, layer: LevelDropout, is_on: Callable[[], bool]) -> None:
        self.layer, self.is_on = layer, is_on
        self.ran = {True: False, False: False}  # in training, and at inference

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a copy of the model follows the strength too, and falls silent with the original

    def drop(self, host: nn.Module, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            self.ran[host.training] = True
            if self.layer.level.device != x.device and not x.is_meta:  # the model has moved
                self.layer.to(x.device)
        return self.layer(x) if host.training and self.is_on() else x

    def before(self, host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return on_input(partial(self.drop, host), args, kwargs)

    def after(self, host: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return on_output(partial(self.drop, host), output)


class SkippingHook(SiteHook):
    """Path dropout that does not compute a branch for the examples that drop it.

    The rows are drawn on the CPU, so nothing waits for a device. A call with any other tensor is only masked.
    """

    def before(self, host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        vars(host).pop(_ROWS, None)
        others = [value for value in (*args, *kwargs.values()) if not isinstance(value, bool | int | None)]
        if not (
            host.training and self.is_on() and self.layer.rate and len(others) == 1 and isinstance(others[0], Tensor)
        ):
            return None
        size, keep = len(others[0]), 1 - self.layer.rate
        rows = (torch.rand(size, device="cpu") < keep).nonzero()[:, 0]
        gain = 1 / keep if len(rows) else 0.0  # one row always runs, or DDP would miss the branch's gradients
        rows = (rows if len(rows) else rows.new_zeros(1)).to(others[0].device, non_blocking=True)
        vars(host)[_ROWS], self.ran[True] = (rows, size, gain), True
        return on_input(lambda x: x if len(rows) == size else x.index_select(0, rows), args, kwargs)

    def after(self, host: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if torch.compiler.is_compiling() or _ROWS not in vars(host):
            return super().after(host, args, output)
        rows, size, gain = vars(host).pop(_ROWS)
        return on_output(lambda y: y.new_zeros(size, *y.shape[1:]).index_add_(0, rows, y, alpha=gain), output)


class TemporarySites:
    """Hooks at `sites`, with the model's own dropout there switched off, until `close` is called.

    Args:
        tops: Each site's rate at full strength, by name.
        gradients_only: Leave passes without gradients alone, such as those of a reference model.
    """

    def __init__(
        self, model: nn.Module, sites: Sequence[Site], tops: Mapping[str, float], *, gradients_only: bool = False
    ) -> None:
        self.hooks: list[SiteHook] = []
        self._undo, self._gradients_only, self._has_gradients = ExitStack(), gradients_only, True
        for site in sites:
            self._attach(model, site, plain_layer(site, 0.0, tops[site.name], steered=True))
        for owner, _, name in (path.rpartition(".") for path in {path for site in sites for path in site.stock_rates}):
            self._undo.callback(setattr, module := lookup(model, owner), name, getattr(module, name))
            setattr(module, name, 0.0)
        if gradients_only:
            first = next(module for module in model.modules() if isinstance(module, nn.Embedding))
            self._undo.enter_context(first.register_forward_pre_hook(self._note_gradients))

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @property
    def layers(self) -> list[LevelDropout]:
        return [hook.layer for hook in self.hooks]

    def idle(self) -> list[LevelDropout]:
        """The layers that have not run. Compiled code cannot say, so held-out passes then stand in for training."""
        mode = next((mode for mode in (True, False) if any(hook.ran[mode] for hook in self.hooks)), None)
        return [] if mode is None else [hook.layer for hook in self.hooks if not hook.ran[mode]]

    def close(self) -> None:
        self._undo.close()
        for layer in self.layers:  # a compiled graph may still hold them
            layer.set_rate(0.0)

    def _attach(self, model: nn.Module, site: Site, layer: LevelDropout) -> None:
        host, neighbour = lookup(model, site.path), nearest_parameter(model, site.path)
        if neighbour is not None and not neighbour.is_meta:
            layer.to(neighbour.device)
        skips = site.kind == PATH and _is_row_wise(host)
        self.hooks.append(hook := (SkippingHook if skips else SiteHook)(layer, self._is_on))
        if skips or site.side == "input":
            self._undo.enter_context(host.register_forward_pre_hook(hook.before, with_kwargs=True))
        if site.side == "output":
            self._undo.enter_context(host.register_forward_hook(hook.after))
        if site.shortens:
            backbone = lookup(model, site.path.rpartition(".")[0])
            self._undo.enter_context(
                backbone.register_forward_pre_hook(partial(keep_grid_if_asked, layer), with_kwargs=True)
            )

    def _note_gradients(self, *_: Any) -> None:
        """Before any block, since reentrant checkpointing runs a block without gradients first."""
        self._has_gradients = torch.is_grad_enabled()

    def _is_on(self) -> bool:
        return not self._gradients_only or self._has_gradients or torch.is_grad_enabled()


def _is_row_wise(branch: nn.Module) -> bool:
    """Whether it is worth skipping, and treats each example on its own."""
    names = [type(module).__name__.lower() for module in branch.modules()]
    return len(names) > 2 and not any(
        part in name for name in names for part in ("batchnorm", "expert", "moe", "multihead")
    )
