"""Giving a backbone the loop: its class is swapped for a subclass, which runs the stock code when nothing is skipped.

A subclass, unlike a replaced method or a hook, follows the module into replicas, copies and compiled code.
"""

import inspect
import threading
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.output_capturing import capture_outputs

from .config import KeepRates
from .families import Family, Inputs, family_of
from .loop import Step, remove_patches, run_blocks, skipping_steps, zero_patches
from .refusals import refuse, why_not_attention, why_not_call
from .scorers import TokenScorers
from .slots import Slots

SLOT = "dropaut_skipping"  # the child of a backbone that holds its token scorers
STATE = "dropaut_loop"
_HOW_TO_TEACH = "Call hf_dropaut.steer on your trainer or around your loop, or hf_dropaut.fit_skipping after training."
_OUTPUT_FLAGS = ("output_hidden_states", "output_attentions")


class Override(NamedTuple):
    """What one caller asks of its own passes. `trace` gets, for each of them, the slots that each block computed."""

    rates: KeepRates
    trace: list[list[Slots]] | None = None


@dataclass
class LoopState:
    """What a backbone's loop does. A pass only reads it. A copy of the model takes only `find_patch_dropout` along."""

    find_patch_dropout: Callable[[Any], Any] | None = None  # from the backbone to a patched token dropout that is on
    find_steered_dropout: Callable[[Any], Any] | None = None  # the same for the layer that a run has added
    scorers: TokenScorers | None = None  # those of a run or a fit, which go before any that the model keeps
    in_training: KeepRates | None = None  # the rates of training passes, while a run teaches the scorers
    watch: dict[int, Step] | None = None  # steps that gather a `Teacher`'s evidence in passes with gradients
    listener: Callable[[Inputs], None] | None = None  # it is shown the inputs of each pass
    is_forced: bool = False  # to run even with nothing to skip, for the sake of its simple mask
    # The caller's own rates, which go before all others.
    override: ContextVar[Override | None] = field(default_factory=lambda: ContextVar("override", default=None))
    # Its `all_tokens` says the same to compiled code, which cannot read a context variable.
    thread: threading.local = field(default_factory=threading.local)

    def __reduce__(self) -> tuple[Any, ...]:
        return LoopState, (self.find_patch_dropout,)


class _Looping:
    stock_backbone: Any
    family: Family
    input_names: tuple[str, ...]
    training: bool
    dropaut_loop: LoopState

    def _plan(self, inputs: Inputs, *, keeps_grid: bool) -> Callable[..., tuple[Tensor, list[Slots]]] | None:
        """Return the loop with this pass's steps, or None if the stock code will do."""
        state, family = self.dropaut_loop, self.family
        if state.listener is not None:
            state.listener({name: inputs[name] for name in self.input_names if inputs.get(name) is not None})
        if torch.compiler.is_compiling():
            override = Override(KeepRates()) if getattr(state.thread, "all_tokens", 0) else None
        else:
            override = state.override.get()
        steps = self._skipping_steps(override)
        trace = override.trace if override else None
        is_needed = state.is_forced or trace is not None
        if steps or is_needed:
            refuse(why_not_call(inputs))
        finders = [find for find in (state.find_patch_dropout, state.find_steered_dropout) if find is not None]
        for layer in [find(self) for find in finders]:
            if layer is not None and (torch.compiler.is_compiling() or layer.rate) and not inputs.get("is_causal"):
                removes = not (steps or keeps_grid or torch.compiler.is_compiling())
                steps[0] = partial(remove_patches if removes else zero_patches, layer)
        return partial(_run, self, family, inputs, steps, trace) if steps or is_needed else None

    def _skipping_steps(self, override: Override | None) -> dict[int, Step]:
        state = self.dropaut_loop
        kept = getattr(self, SLOT).active if hasattr(self, SLOT) else None
        scorers = state.scorers if state.scorers is not None else kept
        if scorers is None:
            return {}
        if state.watch is not None and torch.is_grad_enabled():
            return dict(state.watch)
        if override is not None:
            rates = override.rates
        elif state.in_training is not None and (self.training or torch.is_grad_enabled()):
            rates = state.in_training
        else:
            rates = KeepRates() if kept is None else kept.rates
            if self.training and torch.is_grad_enabled():
                _warn(f"Nothing teaches this model's token scorers. {_HOW_TO_TEACH}")
        if rates.skips and (reason := why_not_attention(self)):
            _warn(f"This model reads all tokens: {reason}.")
            return {}
        return skipping_steps(scorers, rates, self.family.prefix_of(self), reads_text=self.family.reads_text)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy is no part of a run that steers this model, so it is stock unless it has parts that it keeps."""
        state: Any = self.__getstate__()
        if self.dropaut_loop.find_patch_dropout is not None or hasattr(self, SLOT):
            return _blank, (self.stock_backbone,), state
        return object.__new__, (self.stock_backbone,), {key: state[key] for key in state if key != STATE}


class _LoopingTransformers(_Looping):
    config: Any

    def _forward(self, inputs: Inputs) -> Any:
        flags = {flag: inputs.get(flag, getattr(self.config, flag, False)) for flag in _OUTPUT_FLAGS}
        is_recorded = any(bool(flag) for flag in flags.values())
        run = self._plan(inputs, keeps_grid=is_recorded)
        if run is None:
            return self.stock_backbone.forward(self, **inputs)
        output = self._recorded(run, flags) if is_recorded else self.family.output(self, run()[0])
        return output.to_tuple() if inputs.get("return_dict", self.config.return_dict) is False else output

    def _recorded(self: Any, run: Callable[[], tuple[Tensor, list[Slots]]], flags: dict[str, Any]) -> Any:
        """The output with hidden states and attention maps, all at full length and in reading order."""
        seen = _record(self.get_submodule(self.family.recorder), run, return_dict=True, **flags)
        x, computed = seen["result"]
        output = self.family.output(self, x)
        if "hidden_states" in seen:
            pairs = zip([computed[0], *computed], seen["hidden_states"], strict=False)
            states = [None if state is None else slots.lengthen(state) for slots, state in pairs]
            if self.family.reads_text and states[-1] is not None:  # theirs is after the last norm
                states[-1] = x
            output["hidden_states"] = tuple(states)
        if "attentions" in seen:
            pairs = zip(computed, seen["attentions"], strict=False)
            output["attentions"] = tuple(slots.lengthen_attention(maps, computed[0]) for slots, maps in pairs)
        return output


class _LoopingTimm(_Looping):
    def forward_features(self, x: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
        run = self._plan({"x": x, "attn_mask": attn_mask, **options}, keeps_grid=False)
        return self.stock_backbone.forward_features(self, x, attn_mask, **options) if run is None else run()[0]

    def forward_intermediates(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """timm picks and shapes the intermediates, from blocks that give back what the loop computed."""
        run = self._plan({"x": x, **kwargs}, keeps_grid=True)
        return self.stock_backbone.forward_intermediates(
            self if run is None else _Replay(self, run), x, *args, **kwargs
        )


class _Replay:
    grad_checkpointing = False

    def __init__(self, backbone: Any, run: Callable[..., tuple[Tensor, list[Slots]]]) -> None:
        states: list[Tensor] = []
        last, _ = run(states)
        self.backbone = backbone
        self.blocks = [lambda *_, state=state, **__: state for state in states]
        self.norm = lambda x: last if x is states[-1] else backbone.norm(x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backbone, name)


def _run(
    backbone: Any,
    family: Family,
    inputs: Inputs,
    steps: dict[int, Step],
    trace: list[list[Slots]] | None,
    states: list[Tensor] | None = None,
) -> tuple[Tensor, list[Slots]]:
    x, computed = run_blocks(backbone, family, inputs, steps, states)
    if trace is not None:
        trace.append(computed)
    return x, computed


@capture_outputs(tie_last_hidden_states=False)
def _record(recorder: Any, run: Callable[[], Any], **flags: Any) -> dict[str, Any]:
    return {"result": run()}


def _warn(message: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(message, stacklevel=2)


@cache
def _looping_class(stock: Any, family: Family) -> Any:
    """It has the stock class's name and module, by which Transformers and FSDP look things up."""
    parameters = list(inspect.signature(stock.forward).parameters.values())[1:]
    names = tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
    members = {"__module__": stock.__module__, "stock_backbone": stock, "family": family, "input_names": names}
    if family.is_timm:
        return type(stock.__name__, (_LoopingTimm, stock), members)

    def forward(self: _LoopingTransformers, *args: Any, **kwargs: Any) -> Any:
        return self._forward(dict(zip(names, args, strict=False)) | kwargs)

    vars(forward)["__signature__"] = inspect.signature(stock.forward)  # which PEFT reads
    return type(stock.__name__, (_LoopingTransformers, stock), members | {"forward": forward})


def _blank(stock: Any) -> Any:
    return object.__new__(_looping_class(stock, family_of(object.__new__(stock))))


def loop_state(backbone: Any) -> LoopState:
    """The backbone's state, after swapping its class if that is still to do."""
    if not isinstance(backbone, _Looping):
        _swap(backbone, _looping_class(backbone.__class__, family_of(backbone)))
        backbone.dropaut_loop = LoopState()
    return backbone.dropaut_loop


def restore_if_idle(backbone: Any) -> None:
    """Give the backbone its stock class back, unless the loop still has something to do."""
    state = backbone.dropaut_loop
    is_idle = not (hasattr(backbone, SLOT) or state.scorers or state.find_patch_dropout or state.find_steered_dropout)
    if is_idle and "stock_backbone" in vars(type(backbone)):  # FSDP may have put its own subclass on top
        _swap(backbone, backbone.stock_backbone)
        del backbone.dropaut_loop


def _swap(backbone: Any, cls: Any) -> None:
    """Accelerate's device hooks keep the bound method that they wrap, so that is bound anew."""
    old_forward = type(backbone).forward
    backbone.__class__ = cls
    for name, value in vars(backbone).items():
        if getattr(value, "__func__", None) is old_forward:
            vars(backbone)[name] = MethodType(cls.forward, backbone)
