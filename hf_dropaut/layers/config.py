"""`DropAutConfig`: which kind of automatic dropout to use, and where."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Self

from ..errors import DropAutError, check_choice
from .kinds import KINDS

NETWORK_VARIANTS = ("dropaut", "units", "bottleneck")
VARIANTS = (*NETWORK_VARIANTS, "level", "fixed")
MODES = ("steered", "paper")
SCALINGS = ("train", "test")

MAX_STEERED_RATE = 0.8
RATE_IF_ZERO = 0.001  # chosen in benchmarks/start_rate
MAX_SKIPPED_SHARE = 0.8

KindsChoice = str | Sequence[str] | Mapping[str, float | None]


class _DefaultVariant(str):
    """A variant that the user did not choose. It follows the other settings, and a file that is loaded."""


DEFAULT_VARIANT = _DefaultVariant("level")


class Kinds(dict[str, float | None]):
    """Each chosen kind with its rate at full strength, or with None for the family's."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


@dataclass(frozen=True)
class DropAutConfig:
    """Settings for `patch_model` and `patch_config`.

    Args:
        variant: "level" (steered, with no AD network), "dropaut" (a rate per token), "units" or "bottleneck" (a rate
            per token and unit), or "fixed" (ordinary dropout). Paper mode and test scaling default to "dropaut".
        kinds: Kinds of dropout, as names or as a mapping to each one's rate at full strength. None takes those of
            the architecture's family, or "element" alone for the fixed variant and in paper mode.
        rate: The rate of element dropout at strength 0. With None it is each site's own.
        rate_if_zero: The rate in place of a site's own if that is 0, at which an AD network would learn nothing.
            With None, patching takes 0.001 if a variant with an AD network is named, and otherwise keeps 0.
        constraint: The range (c0, c1) that every rate of element dropout stays in. None is (0, 0.8) when steered,
            widened to hold `rate`, and otherwise (0, 1).
        reduction_ratio: How many times narrower than the site the bottleneck is.
        scaling: "train" divides by the keep rate while training, so inference is the identity.
            "test" multiplies by the input-dependent keep rate at inference.
        mode: "steered", or "paper" for the DropAut paper's equations as written.
        sites: Site names or globs, such as "blocks.*.mlp". None takes them all.
        skip_tokens: Add token scorers, which learn which tokens a classifier need not compute. True, or the share of
            the blocks' work to skip.
    """

    variant: str = DEFAULT_VARIANT
    _: KW_ONLY
    kinds: KindsChoice | None = None
    rate: float | None = None
    rate_if_zero: float | None = None
    constraint: tuple[float, float] | None = None
    reduction_ratio: int = 16
    scaling: str = "train"
    mode: str = "steered"
    sites: Sequence[str] | None = None
    skip_tokens: bool | float = False

    @classmethod
    def paper(cls, variant: str = "bottleneck", **options: Any) -> Self:
        """The paper's preferred settings: `mode="paper"` and `scaling="test"`."""
        return cls(variant, **{"mode": "paper", "scaling": "test", **options})

    def __post_init__(self) -> None:
        if self.has_default_variant:
            needs_network = self.mode == "paper" or self.scaling == "test"
            object.__setattr__(self, "variant", _DefaultVariant("dropaut") if needs_network else DEFAULT_VARIANT)
        check_choice("variant", self.variant, VARIANTS)
        check_choice("mode", self.mode, MODES)
        check_choice("scaling", self.scaling, SCALINGS)
        if not isinstance(self.reduction_ratio, int) or self.reduction_ratio < 1:
            raise DropAutError(f"reduction_ratio={self.reduction_ratio!r}: use a whole number, 1 or more.")
        if self.mode == "paper" and self.variant not in NETWORK_VARIANTS:
            raise DropAutError(
                f"variant={self.variant!r} has no AD network, which mode='paper' needs. "
                f"Use mode='steered', or one of {', '.join(NETWORK_VARIANTS)}."
            )
        # Plain tuples and floats keep the settings hashable, and equal after a trip through JSON.
        if self.constraint is not None:
            object.__setattr__(self, "constraint", _checked_range(self.constraint))
        if self.kinds is not None:
            object.__setattr__(self, "kinds", checked_kinds(self.kinds))
        if self.sites is not None:
            object.__setattr__(self, "sites", checked_patterns(self.sites))
        object.__setattr__(self, "skip_tokens", checked_skip_tokens(self.skip_tokens))
        for name in ("rate", "rate_if_zero"):
            object.__setattr__(self, name, _checked_rate(name, getattr(self, name)))
        if self.rate is not None and self.constraint and not self.constraint[0] <= self.rate <= self.constraint[1]:
            raise DropAutError(f"rate={self.rate} lies outside constraint={self.constraint}. Change one of them.")
        if self.rate is not None and self.mode == "paper":
            warnings.warn("rate has no effect in mode='paper', where the AD network alone sets it.", stacklevel=3)

    @property
    def uses_rate_if_zero(self) -> bool:
        return self.variant in NETWORK_VARIANTS and self.is_steered and self.rate is None

    @property
    def has_default_variant(self) -> bool:
        return isinstance(self.variant, _DefaultVariant)

    @property
    def is_steered(self) -> bool:
        return self.mode != "paper" and self.variant != "fixed"

    @property
    def rate_range(self) -> tuple[float, float]:
        """`constraint`, or its default for these settings."""
        if self.constraint is not None:
            return self.constraint
        if not self.is_steered:
            return (0.0, 1.0)
        return (0.0, max(MAX_STEERED_RATE, self.rate or 0.0))


def checked_kinds(kinds: Any) -> Kinds:
    names = [kinds] if isinstance(kinds, str) else kinds
    if not isinstance(names, Mapping | Sequence | set | frozenset) or not names:
        raise DropAutError(
            f"kinds={kinds!r}: give names, as in ['element', 'token'], or rates, as in {{'token': 0.3}}."
        )
    chosen = Kinds()
    for name in names:
        check_choice("kinds", name, KINDS)
        max_rate = names[name] if isinstance(names, Mapping) else None
        if max_rate is not None and not (isinstance(max_rate, Real) and 0 <= float(max_rate) < 1):
            raise DropAutError(f"kinds: the rate {max_rate!r} of {name!r} must be from 0 up to, but not including, 1.")
        chosen[name] = None if max_rate is None else float(max_rate)
    return chosen


def checked_patterns(sites: str | Sequence[str]) -> tuple[str, ...]:
    patterns = (sites,) if isinstance(sites, str) else tuple(sites)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise DropAutError(f"sites={sites!r}: give names or globs such as ['head', 'blocks.*.mlp'], or None.")
    return patterns


def checked_skip_tokens(skip_tokens: Any) -> bool | float:
    if isinstance(skip_tokens, bool):
        return skip_tokens
    if not (isinstance(skip_tokens, Real) and 0 < float(skip_tokens) <= MAX_SKIPPED_SHARE):
        raise DropAutError(
            f"skip_tokens={skip_tokens!r}: use True, False, or the share of the work to skip, "
            f"above 0 and up to {MAX_SKIPPED_SHARE}."
        )
    return float(skip_tokens)


def _checked_rate(name: str, rate: Any) -> float | None:
    if rate is not None and not (isinstance(rate, Real) and 0 <= float(rate) < 1):
        raise DropAutError(f"{name}={rate!r}: a drop rate is a number from 0 up to, but not including, 1.")
    return None if rate is None else float(rate)


def _checked_range(constraint: Any) -> tuple[float, float]:
    try:
        low, high = (float(bound) for bound in constraint)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (0 <= low <= 1 and 0 <= high <= 1):
        raise DropAutError(f"constraint={constraint!r}: give two drop rates from 0 to 1, such as (0.0, 0.2).")
    if low > high:
        raise DropAutError(f"constraint={(low, high)}: the lower bound exceeds the upper. Did you mean {(high, low)}?")
    if low == 1:
        raise DropAutError(f"constraint={(low, high)} would drop every unit. Use a lower bound under 1.")
    return low, high
