"""Dropout that lives in hooks alone, so that the model's modules, tensors and config stay as they are."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..layers import LevelDropout
from ..layers.kinds import PATH
from ..skipping import drop_patches_in_loop
from .families import entry_modules
from .hooks import on_input, on_output
from .layers import plain_layer
from .modules import lookup, nearest_parameter
from .site import Site
from .transient_hooks import left_out_of_copies

_ROWS = "dropaut_rows"  # kept on a branch between its two hooks, so that each replica of it has its own


class SiteHook:
    """Runs a layer while its host is in training mode."""

    def __init__(self, layer: LevelDropout, is_on: Callable[[], bool]) -> None:
        self.layer = layer
        self.is_on = is_on
        self.ran = {True: False, False: False}  # in training, and at inference

    def layer_if_on(self, host: nn.Module) -> LevelDropout | None:
        if not torch.compiler.is_compiling():
            self.ran[host.training] = True
        return self.layer if host.training and self.is_on() else None

    def drop(self, host: nn.Module, x: Tensor) -> Tensor:
        if not (torch.compiler.is_compiling() or x.is_meta) and self.layer.level.device != x.device:
            self.layer.to(x.device)  # the model has moved
        return x if self.layer_if_on(host) is None else self.layer(x)

    def before(self, host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return on_input(partial(self.drop, host), args, kwargs)

    def after(self, host: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return on_output(partial(self.drop, host), output)


class BranchHook(SiteHook):
    """Path dropout that does not compute a branch for the examples that drop it.

    The rows are drawn on the CPU, so nothing waits for a device. A call with any other tensor is only masked.
    """

    def before(self, host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        vars(host).pop(_ROWS, None)
        others = [value for value in (*args, *kwargs.values()) if not isinstance(value, bool | int | None)]
        has_one_tensor = len(others) == 1 and isinstance(others[0], Tensor)
        if not (host.training and self.is_on() and self.layer.rate and has_one_tensor):
            return None
        size, keep = len(others[0]), 1 - self.layer.rate
        rows = (torch.rand(size, device="cpu") < keep).nonzero()[:, 0]
        gain = 1 / keep if len(rows) else 0.0  # one row always runs, or DDP would miss the branch's gradients
        rows = (rows if len(rows) else rows.new_zeros(1)).to(others[0].device, non_blocking=True)
        vars(host)[_ROWS] = (rows, size, gain)
        self.ran[True] = True
        return on_input(lambda x: x if len(rows) == size else x.index_select(0, rows), args, kwargs)

    def after(self, host: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if torch.compiler.is_compiling() or _ROWS not in vars(host):
            return super().after(host, args, output)
        rows, size, gain = vars(host).pop(_ROWS)
        return on_output(lambda y: y.new_zeros(size, *y.shape[1:]).index_add_(0, rows, y, alpha=gain), output)


class TemporarySites:
    """Hooks at `sites` that add to the model's own dropout, until `close` is called.

    With `gradients_only`, passes without gradients are left alone, such as those of a reference model.
    """

    def __init__(self, model: nn.Module, sites: Sequence[Site], *, gradients_only: bool = False) -> None:
        self.hooks: dict[Site, SiteHook] = {}
        self._cleanup = ExitStack()
        self._has_gradients = True
        with torch.inference_mode(False):
            for site in sites:
                self._attach(model, site)
        for entry in entry_modules(model) if gradients_only else ():
            self._keep(entry, entry.register_forward_pre_hook(self._note_gradients))
        torch.compiler.reset()  # code that is already compiled would not notice new hooks

    def idle(self) -> list[Site]:
        """The sites that have not run. Compiled code cannot say, so held-out passes then stand in for training."""
        for mode in (True, False):
            if any(hook.ran[mode] for hook in self.hooks.values()):
                return [site for site, hook in self.hooks.items() if not hook.ran[mode]]
        return []

    def close(self) -> None:
        self._cleanup.close()
        for hook in self.hooks.values():  # a compiled graph may still hold them
            hook.layer.set_rate(0.0)

    def _keep(self, host: nn.Module, handle: RemovableHandle) -> None:
        self._cleanup.enter_context(left_out_of_copies(host, handle))

    def _attach(self, model: nn.Module, site: Site) -> None:
        host = lookup(model, site.path)
        layer = plain_layer(model, site, 0.0, steered=True)
        neighbour = nearest_parameter(model, site.path)
        if neighbour is not None and not neighbour.is_meta:
            layer.to(neighbour.device)
        skips = site.kind == PATH and _is_row_wise(host)
        hook = self.hooks[site] = (BranchHook if skips else SiteHook)(layer, self._is_on)
        backbone = lookup(model, site.path.rpartition(".")[0])
        if site.shortens and drop_patches_in_loop(backbone, hook.layer_if_on, until=self._cleanup):
            return
        if skips or site.side == "input":
            self._keep(host, host.register_forward_pre_hook(hook.before, with_kwargs=True))
        if site.side == "output":
            self._keep(host, host.register_forward_hook(hook.after))

    def _note_gradients(self, entry: nn.Module, args: object) -> None:
        """Note the mode before any block, since reentrant checkpointing runs a block without gradients first."""
        self._has_gradients = torch.is_grad_enabled()

    def _is_on(self) -> bool:
        return self._has_gradients or torch.is_grad_enabled()


def _is_row_wise(branch: nn.Module) -> bool:
    """Whether it is worth skipping, and treats each example on its own."""
    names = [type(module).__name__.lower() for module in branch.modules()]
    mixes_examples = any(part in name for name in names for part in ("batchnorm", "expert", "moe", "multihead"))
    return len(names) > 2 and not mixes_examples
