"""`Skipper`: the hooks that let an encoder's networks choose its tokens, and putting them into a model."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.clusters import cluster
from ..layers.tokens import Cut, Kept, best_slots, cut_to, most_alike
from ..sites.encoders import Encoder, encoders_in
from ..sites.patch_removal import stop_removing
from ..sites.shortening import Hooks, Shortener
from ..sites.transient_hooks import left_out_of_copies
from .networks import SkipNetworks
from .plan import CLUSTER, DROP, POOL, WHOLE, Plan, Setting
from .refusals import refuse, why_not_call

SLOT = "dropaut_skipping"
_SKIPPER = "dropaut_skipper"


class Skipper(Shortener):
    """Attributes:
    in_training: The setting for training passes, while a run teaches the networks.
    forced: The setting for all passes, which comes before any other.
    """

    def __init__(self, encoder: Encoder, own_networks: SkipNetworks | None = None) -> None:
        super().__init__(encoder)
        self.prefix_tokens = encoder.prefix_tokens
        self.own_networks = own_networks
        self.hooks: Hooks = []
        self.in_training: Setting | None = None
        self.forced: Setting | None = None
        self._record: list[list[Kept]] | None = None
        self._has_warned = False

    @property
    def networks(self) -> SkipNetworks:
        return self.own_networks or getattr(self.encoder.backbone, SLOT).active

    @property
    def setting(self) -> Setting:
        """The one that a pass would use now. Networks that the model does not keep skip only in training."""
        if self.forced is not None:
            return self.forced
        if self.in_training is not None and (self.encoder.backbone.training or torch.is_grad_enabled()):
            return self.in_training
        return Setting() if self.own_networks else self.networks.setting

    @contextmanager
    def using(self, setting: Setting) -> Iterator[None]:
        before, self.forced = self.forced, setting
        try:
            yield
        finally:
            self.forced = before

    @contextmanager
    def recording(self) -> Iterator[list[list[Kept]]]:
        """Gives a list that gets, for each pass, what each block computed."""
        self._record = []
        try:
            yield self._record
        finally:
            self._record = None

    def cut(self, index: int, x: Tensor, slots: Callable[[], Kept]) -> Cut | None:
        cut = self._choose(index, x, slots)
        if self._record is not None and index < self.depth:
            if index == 0:
                self._record.append([])
            self._record[-1].append(cut.kept if cut else slots())
        return cut

    def _choose(self, index: int, x: Tensor, slots: Callable[[], Kept]) -> Cut | None:
        networks = self.networks
        plan = networks.plan
        if index not in plan.blocks or not (setting := self.setting).skips:
            return None
        site = plan.blocks.index(index)
        keep_before, keep = (WHOLE, *setting.keep)[site : site + 2]
        if keep == keep_before or x.shape[1] <= plan.floor:
            return None
        kept = slots()
        width = plan.count(kept.slot_of.shape[1], keep)
        counts = (kept.lengths * keep // WHOLE).clamp(min=plan.floor).minimum(kept.lengths)
        log_needs = networks(site, x)
        if setting.way == CLUSTER:
            return cluster(x, kept, log_needs, counts, prefix_tokens=self.prefix_tokens, width=width)
        scores = log_needs + kept.sizes.log()  # a slot is needed once for each token that it stands for
        chosen = best_slots(scores, kept, self.prefix_tokens, width)
        return cut_to(kept, chosen, counts, self._hosts(setting.way, x, kept, chosen, counts))

    def _hosts(self, way: str, x: Tensor, kept: Kept, chosen: Tensor, counts: Tensor) -> Tensor | None:
        """The new slot that each skipped token joins. The better half host none, so that they are not diluted."""
        if way == DROP:
            return None
        counts = counts[:, None]
        if way == POOL:
            return (counts - 1).clamp(min=0)
        ranks = torch.arange(chosen.shape[1], device=x.device)
        first_host = (counts // 2).clamp(min=self.prefix_tokens)
        return most_alike(x, kept, chosen, (first_host <= ranks) & (ranks < counts))

    def install(self) -> Hooks:
        backbone = self.encoder.backbone
        check = backbone.register_forward_pre_hook(self._check_call, with_kwargs=True)
        self.hooks = [(backbone, check), *super().install()]
        return self.hooks

    @torch.compiler.disable
    def _check_call(self, backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        stop_removing()
        is_taught = self.in_training is not None
        if self.setting.skips or (is_taught and backbone.training):
            refuse(why_not_call(self.encoder, kwargs))
        is_trained = backbone.training and torch.is_grad_enabled()
        if is_trained and not (is_taught or self._has_warned or self.forced is not None):
            self._has_warned = True
            result = "they will not follow the model" if self.networks.skips else "it will skip nothing"
            warnings.warn(
                f"Nothing teaches this model's token-skipping networks, so {result}. Call hf_dropaut.steer on your "
                "trainer or around your loop, or hf_dropaut.fit_skipping after training.",
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not part of the run that teaches this one."""
        return super().__getstate__() | {"in_training": None, "forced": None, "_record": None}


def _new_networks(encoder: Encoder, plan: Plan) -> SkipNetworks:
    networks = SkipNetworks(plan, encoder.width)
    return networks if networks.weight.is_meta else networks.to(next(encoder.blocks[0].parameters()).device)


def attach(model: nn.Module, plan: Plan) -> SkipNetworks:
    """Give the model networks that it keeps. They skip nothing until they have learned."""
    encoder = encoders_in(model)[0]
    networks = _new_networks(encoder, plan)
    encoder.backbone.add_module(SLOT, networks.train(encoder.backbone.training))
    skipper = vars(encoder.backbone)[_SKIPPER] = Skipper(encoder)
    skipper.install()
    return networks


def attach_for_now(model: nn.Module, plan: Plan, cleanup: ExitStack) -> Skipper:
    """Let the model skip in hooks alone, until `cleanup` is closed. Its modules, tensors and copies stay stock."""
    encoder = encoders_in(model)[0]
    skipper = Skipper(encoder, _new_networks(encoder, plan))
    for host, handle in skipper.install():
        cleanup.enter_context(left_out_of_copies(host, handle))
    return skipper


def detach(model: nn.Module) -> None:
    """Remove all that `attach` added."""
    if skipper := skipper_of(model):
        for _, handle in skipper.hooks:
            handle.remove()
        delattr(skipper.encoder.backbone, SLOT)
        del vars(skipper.encoder.backbone)[_SKIPPER]


def skipper_of(model: nn.Module) -> Skipper | None:
    return next((vars(module)[_SKIPPER] for module in model.modules() if _SKIPPER in vars(module)), None)


def networks_of(model: nn.Module) -> SkipNetworks | None:
    """The networks that the model keeps, if any."""
    skipper = skipper_of(model)
    return skipper.networks if skipper else None


@contextmanager
def all_tokens(model: nn.Module) -> Iterator[None]:
    """Make the model read all its tokens inside this block. A model that does not skip is left as it is."""
    with ExitStack() as stack:
        if skipper := skipper_of(model):
            stack.enter_context(skipper.using(Setting()))
        yield
