"""A model's dropout as one dial: from the strength to the rate at each site."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torch import nn

from ...errors import DropAutError
from ...inference import drop_rates
from ...layers import LevelDropout, all_layers, named_layers
from ...layers.config import Kinds
from ...layers.kinds import ELEMENT
from ...sites.conventions import warn_if_partly_covered
from ...sites.families import family_of
from ...sites.finding import all_sites, lora_sites
from ...sites.layers import stock_rate
from ...sites.modules import lookup
from ...sites.site import SCALE_ONLY, Site, check_kinds, max_rates_of
from ...sites.temporary import TemporarySites
from ..migrations import UNSTEERED_RATES
from ..run import Run


@dataclass(frozen=True)
class SiteRate:
    """One site at one strength. `rate` includes the model's own dropout there."""

    kind: str
    is_lora: bool
    own_rate: float
    max_rate: float
    rate: float


def rate_at(strength: float, own_rate: float, max_rate: float) -> float:
    return own_rate + strength * max(max_rate - own_rate, 0.0)


class Dial:
    """The layers of a patched model, and hooks at all other sites.

    The hooks are attached when the strength first leaves 0, so until then the model is untouched.
    """

    def __init__(self, model: nn.Module, kinds: Kinds | None, gradients_only: bool) -> None:
        self.model = model
        self.layers = _steered_layers(model, kinds)
        self._kinds = kinds
        self._gradients_only = gradients_only
        self._hooks: TemporarySites | None = None
        self._idle: list[Site] = []  # when the hooks were taken out
        self._find_sites()
        if not self.layers:
            self._check_sites()
        for layer in self.layers:
            layer.patience = None

    @property
    def is_chosen(self) -> bool:
        """Whether the user has named the kinds."""
        return self._kinds is not None or any(layer.is_chosen for layer in self.layers)

    @property
    def is_in_eval_mode(self) -> bool:
        """Whether no module that would drop is in training mode."""
        return not any(module.training for module in self.layers or self._hosts)

    @property
    def rate_if_zero(self) -> float:
        """The rate at strength 0 of the AD networks at sites whose own rate is 0."""
        return next((layer.own_rate for layer in self.layers if layer.is_lifted), 0.0)

    @rate_if_zero.setter
    def rate_if_zero(self, rate: float) -> None:
        for layer in self.layers:
            if layer.is_lifted:
                layer.own_rate = rate

    def present_strength(self) -> float:
        """0, unless the layers of a patched model have been steered before."""
        shares = [0.0]
        for layer in self.layers:
            span = self._max_rate(layer) - layer.own_rate
            resting = [layer.starting_rate, *(UNSTEERED_RATES if layer.is_lifted or not layer.own_rate else ())]
            has_moved = all(abs(layer.rate - rate) > 1e-6 for rate in resting)
            if has_moved and span > 0 and layer.rate > layer.clamped(layer.own_rate) + 1e-6:
                shares.append((layer.rate - layer.own_rate) / span)
        return min(max(shares), 1.0)

    def set_strength(self, strength: float) -> None:
        for layer in self.layers:
            layer.set_rate(rate_at(strength, layer.own_rate, self._max_rate(layer)))
        if strength and self._sites and self._hooks is None:
            self._hooks = TemporarySites(self.model, self._sites, gradients_only=self._gradients_only)
        for site, hook in self._hooks.hooks.items() if self._hooks else ():
            found = self._site_rate(site, strength)
            # This second dropout and the model's own must together drop a share of `found.rate`.
            hook.layer.set_rate((found.rate - found.own_rate) / (1 - found.own_rate))

    def rates(self, strength: float) -> list[SiteRate]:
        """Those of all sites but the ones that are known never to run."""
        rates = []
        for layer in self.layers:
            rate = layer.clamped(rate_at(strength, layer.own_rate, self._max_rate(layer)))
            rates.append(SiteRate(layer.kind, False, layer.own_rate, self._max_rate(layer), rate))
        idle = set(self.idle())
        return rates + [self._site_rate(site, strength) for site in self._sites if site not in idle]

    def mean_rate(self, strength: float) -> float:
        """The mean rate of element dropout, or of the other kinds where there is none."""
        rates = self.rates(strength)
        return fmean([site.rate for site in rates if site.kind == ELEMENT] or [site.rate for site in rates])

    def idle(self) -> list[Site]:
        return self._hooks.idle() if self._hooks else self._idle

    def follow_the_model(self, strength: float) -> None:
        """Find the sites again, since adapters or a new head may have come."""
        before = self._hosts
        self._find_sites()
        if self._hosts != before:
            self.close()
            self._idle = []
            self.set_strength(strength)

    def close(self) -> None:
        self._idle = self.idle()
        if self._hooks:
            self._hooks.close()
        self._hooks = None

    def _find_sites(self) -> None:
        self._family = family_of(self.model)
        if self.layers:
            elements = [layer for layer in self.layers if layer.kind == ELEMENT]
            self._max_rates = {ELEMENT: self._max_rate(elements[0])} if elements else {}
            self._found = list(lora_sites(self.model))
        else:
            max_rates = max_rates_of(self._kinds, self._family)
            self._max_rates = {kind: rate for kind, rate in max_rates.items() if rate or self._kinds}
            self._found = [site for site in all_sites(self.model) if site.default]
        self._sites = [site for site in self._found if site.kind in self._max_rates]
        self._hosts = [lookup(self.model, site.path) for site in self._sites]

    def _check_sites(self) -> None:
        if self._kinds is not None:
            check_kinds(self._kinds, self._sites)
        if not self._sites:
            name = type(self.model).__name__
            raise DropAutError(f"{name} has no place for dropout. Add nn.Dropout where you want it.")
        warn_if_partly_covered(self.model, [site for site in self._found if site.kind == ELEMENT])

    def _max_rate(self, layer: LevelDropout) -> float:
        if self._kinds is None:
            return layer.max_rate
        if (chosen := self._kinds.get(layer.kind, 0.0)) is not None:
            return chosen
        return layer.max_rate or max_rates_of(layer.kind, self._family)[layer.kind]

    def _site_rate(self, site: Site, strength: float) -> SiteRate:
        own_rate = stock_rate(self.model, site)  # read each time, since a callback may change it
        max_rate = self._max_rates[site.kind]
        return SiteRate(site.kind, site.place == "lora", own_rate, max_rate, rate_at(strength, own_rate, max_rate))


class FixedDial(Dial):
    """For a model whose dropout is left alone: it moves no rate, and only reads them."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._kinds = self._hooks = None
        self.layers, self._sites, self._hosts, self._idle = [], [], [], []

    def follow_the_model(self, strength: float) -> None:
        pass

    def mean_rate(self, strength: float) -> float:
        run = self._run
        depends_on_input = run.held_out and any(layer.has_network for layer in named_layers(run.model).values())
        with run.held_out_pass():
            return measured_rate(run.model, next(iter(run.held_out_batches()), None) if depends_on_input else None)


def measured_rate(model: nn.Module, batch: Any = None) -> float:
    """The mean rate of element dropout, or else of all kinds. AD networks are measured on `batch`."""
    layers = all_layers(model)
    if not layers:
        return fmean([module.p for module in model.modules() if isinstance(module, nn.Dropout)] or [0.0])
    rates = drop_rates(model, batch)
    return fmean([rate for name, rate in rates.items() if layers[name].kind == ELEMENT] or rates.values())


def has_fixed_dropout(model: nn.Module) -> bool:
    """Whether it was patched with the fixed variant or in paper mode, whose rates no strength moves."""
    present = [layer for layer in all_layers(model).values() if not (layer.site and layer.site.role == SCALE_ONLY)]
    return bool(present) and not any(layer.steered for layer in present)


def _steered_layers(model: nn.Module, kinds: Kinds | None) -> list[LevelDropout]:
    if has_fixed_dropout(model):
        raise DropAutError(
            "This model was patched with fixed or paper-mode dropout, which kinds= and schedule= cannot change. "
            "Leave them out, or steer export_plain(model)."
        )
    layers = [layer for layer in all_layers(model).values() if layer.steered]
    if layers and kinds is not None:
        check_kinds(kinds, [layer for layer in layers if layer.kind in kinds])
    return layers
