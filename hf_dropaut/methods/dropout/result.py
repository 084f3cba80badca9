"""What steering did to a model's dropout."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from ...errors import first_few
from .controller import Reading
from .dial import SiteRate

IN_EVAL_MODE = "The model is in eval mode, so nothing is dropped. Call model.train() before training."
NOT_FINITE = "Most held-out losses are not finite, so overfitting cannot be seen. Look for NaN in the held-out data."

_KEEPS = "keeps the dropout that it starts with"
_PLANS = {
    "steered": (
        "Dropout ({kinds}) is steered by the held-out loss. Its strength, from 0 (the starting rates) to 1 (the "
        "highest), rises when the model overfits."
    ),
    "scheduled": "Dropout ({kinds}) follows a schedule.",
    "fixed": "This model's dropout is not steered.",
    "pretrained": (
        f"This model is pretrained, so it {_KEEPS}. To add dropout, pass `--kinds element token` (`kinds=` in Python)."
    ),
    "one pass": f"No example is seen twice in this run, so the model {_KEEPS}.",
    "nothing held out": f"No examples could be set aside, so the model {_KEEPS}. Pass held_out=.",
}


@dataclass(frozen=True)
class KindRates:
    """The means over the sites of one kind."""

    name: str
    sites: int
    own_rate: float
    rate: float
    max_rate: float

    @classmethod
    def of(cls, sites: Sequence[SiteRate]) -> tuple[Self, ...]:
        groups: dict[str, list[SiteRate]] = {}
        for site in sites:
            groups.setdefault(f"{site.kind} (LoRA input)" if site.is_lora else site.kind, []).append(site)
        return tuple(
            cls(
                name,
                sites=len(group),
                own_rate=fmean(site.own_rate for site in group),
                rate=fmean(site.rate for site in group),
                max_rate=fmean(max(site.max_rate, site.own_rate) for site in group),
            )
            for name, group in groups.items()
        )


@dataclass(frozen=True)
class DropoutResult:
    """The course of the strength, and the rates that it left."""

    plan: str  # what sets the strength: a key of `_PLANS`
    strength: float
    rates: dict[str, float]  # each kind's mean rate at `strength`
    kinds: tuple[KindRates, ...]  # more figures, with the inputs of LoRA apart
    last: Reading | None  # the last update. None before the first.
    peak: float
    raised_at: int | None  # the first step after which the strength was above 0
    kept_step: int | None  # the step whose weights the model has, if that is not the last
    never_ran: tuple[str, ...]  # sites that are left out of the rates
    warnings: tuple[str, ...]
    reason: str | None
    rate_if_zero: float = 0.0  # the starting rate of the AD networks at sites whose own rate is 0
    has_idle_networks: bool = False  # whether there are AD networks, all at a rate of 0

    def __str__(self) -> str:
        sentences = [_PLANS[self.plan].format(kinds=", ".join(kind.name for kind in self.kinds))]
        if self.rate_if_zero:
            sentences.append(f"Sites whose own rate is 0 start at {self.rate_if_zero:g}, so that AD networks learn.")
        if self.has_idle_networks and not self.peak:
            sentences.append("The AD networks are idle at a rate of 0. To train them, pass `--drop_rate` or `rate=`.")
        if self.last is not None:
            sentences += self._course(self.last)
        if self.kept_step is not None and self.raised_at is not None:
            sentences.append(f"The model is the checkpoint of step {self.kept_step}, at strength {self.strength:.2f}.")
        if self.never_ran:
            sentences.append(f"Never ran, and not counted: {first_few(self.never_ran, 3)}.")
        return " ".join([*sentences, *self.warnings])

    @property
    def table(self) -> list[str]:
        lines = [f"Strength {self.strength:.2f}.", f"{'kind':<22}{'sites':>6}{'own':>8}{'rate':>8}{'max':>8}"]
        for kind in self.kinds:
            lines.append(f"{kind.name:<22}{kind.sites:>6}{kind.own_rate:>8.3f}{kind.rate:>8.3f}{kind.max_rate:>8.3f}")
        return lines

    def _course(self, last: Reading) -> list[str]:
        held_out = "" if last.held_out_loss is None else f", one held-out batch {last.held_out_loss:.3f}"
        losses = f"Last losses: training {last.loss:.3f}{held_out}."
        if self.plan == "fixed":
            return [losses]
        if self.raised_at is not None:
            path = f"rose from step {self.raised_at}, peaked at {self.peak:.2f} and ended at {last.strength:.2f}"
        elif self.plan == "steered":
            path = f"stayed at 0, since {self.reason}"
        else:
            path = "stayed at 0"
        return [f"In {last.step} steps the strength {path}.", losses]
