"""Where a model may skip tokens, and how many it keeps there for a given share of its work."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any, Self

from ..errors import DropAutError
from ..layers.config import MAX_SKIPPED_SHARE

DROP, POOL, MERGE, CLUSTER = MERGE_METHODS = ("drop", "pool", "merge", "cluster")  # stored by their indices
WHOLE = 1000  # keep rates are in thousandths, so that the host and the device count alike
_LEAST_DEFAULT = 0.2  # rows that are too short for this share take little time anyway
_MOST_EXCESS = 0.05  # over the share that was asked for, in rows of any length
_STAGES = 6
_LONG_ROW = 10  # in multiples of the floor


@dataclass(frozen=True)
class SkipDefaults:
    """The defaults for one kind of input. `SkipConfig` describes the other fields."""

    share: float
    floor: int
    first_stage: int  # the first site follows this many sixths of the blocks
    warm_up: float  # the share of a run that reads all tokens first. A text model needs longer to find what matters.
    ramp: float  # the share of a run over which skipping then grows
    full_step_every: int  # from then on, one step in this many reads all tokens
    merge_method: str
    steepness: float


TEXT = SkipDefaults(
    share=0.55, floor=32, first_stage=1, warm_up=0.15, ramp=0.07, full_step_every=10, merge_method=MERGE, steepness=1.5
)
IMAGES = SkipDefaults(
    share=0.4, floor=8, first_stage=2, warm_up=0.03, ramp=0.0, full_step_every=25, merge_method=CLUSTER, steepness=2.0
)


@dataclass(frozen=True)
class KeepRates:
    """How much a model skips. The default skips nothing."""

    keep: tuple[int, ...] = ()  # for each site, the thousandths of a row's own length that are left after it
    merge_method: str = MERGE  # what becomes of the other tokens; see `cuts`

    @property
    def skips(self) -> bool:
        return any(keep < WHOLE for keep in self.keep)

    def eased(self, strength: float) -> Self:
        """From skipping nothing at strength 0, to these rates at 1."""
        return replace(self, keep=tuple(round(WHOLE - strength * (WHOLE - keep)) for keep in self.keep))


@dataclass(frozen=True)
class SkipConfig:
    """What is fixed when a model gets its token scorers."""

    depth: int  # the number of blocks
    blocks: tuple[int, ...]  # those that have a site before them
    floor: int  # the fewest tokens that a row is cut to
    share: float  # of the blocks' work, to skip
    is_default: bool  # whether the user left the share open, so that a lower one may be chosen
    merge_method: str = MERGE  # used unless another changes the answers less. It is stored as "way".
    steepness: float = 1.5  # the log of the keep rate falls with this power of the depth

    @classmethod
    def of(cls, depth: int, defaults: SkipDefaults, skip_tokens: bool | float) -> Self:
        is_default = skip_tokens is True
        share = defaults.share if is_default else float(skip_tokens)
        first_stage = defaults.first_stage if share <= 0.5 else 1
        blocks = sorted({max(1, depth * stage // _STAGES) for stage in range(first_stage, _STAGES)})
        return cls(depth, tuple(blocks), defaults.floor, share, is_default, defaults.merge_method, defaults.steepness)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        try:
            values: Any = {"merge_method" if key == "way" else key: value for key, value in saved.items()}
            config = cls(**values | {"blocks": tuple(saved["blocks"])})
            if config._is_valid():
                return config
        except (AttributeError, KeyError, TypeError):
            pass
        raise DropAutError(f"The stored settings of token skipping are damaged: {saved}. Restore the original file.")

    def to_dict(self) -> dict[str, Any]:
        saved = asdict(self) | {"blocks": list(self.blocks)}
        return {"way" if key == "merge_method" else key: value for key, value in saved.items()}

    def asking(self, skip_tokens: bool | float) -> Self:
        """This config with the share that a later call asks for, if it names one."""
        return self if isinstance(skip_tokens, bool) else replace(self, share=float(skip_tokens), is_default=False)

    @property
    def merge_methods(self) -> list[str]:
        """Those that are worth a try, from its own on. Clustering does not suit texts."""
        return [self.merge_method, *(method for method in (MERGE, DROP, POOL) if method != self.merge_method)]

    def skipped(self, rates: KeepRates, lengths: Sequence[int]) -> float:
        """The share of the blocks' work that is skipped in rows of these lengths. Each token counts once in a block."""
        spans = [end - start for start, end in zip(self.blocks, [*self.blocks[1:], self.depth], strict=True)]
        saved = sum(
            span * fmean(max(0, length - max(self.floor, length * keep // WHOLE)) for length in lengths)
            for span, keep in zip(spans, rates.keep, strict=False)
        )
        return saved / (self.depth * max(1.0, fmean(lengths)))

    def rates(self, share: float, lengths: Sequence[int], merge_method: str | None = None) -> KeepRates:
        """The rates that skip `share` of the work in such rows, or as much of it as the floor allows.

        Long rows do not make up for those near the floor: by default not at all, and else by a few points.
        """
        if self.is_default:
            steps = self._halvings(share, [_LONG_ROW * self.floor])
        else:
            steps = min(self._halvings(share, lengths), self._halvings(share + _MOST_EXCESS, [WHOLE * self.floor]))
        return KeepRates(self._keep(steps), merge_method or self.merge_method)

    def is_worthwhile(self, rates: KeepRates, lengths: Sequence[int]) -> bool:
        return self.skipped(rates, lengths) > (_LEAST_DEFAULT if self.is_default else 0)

    def little_to_save(self) -> str:
        return f"there is little to save, since most rows are near or under the {self.floor} tokens that each one keeps"

    def _halvings(self, share: float, lengths: Sequence[int]) -> float:
        """How often a row must be halved over the whole depth, found by bisection."""
        mild, hard = 0.0, 128.0
        for _ in range(20):
            middle = (mild + hard) / 2
            if self.skipped(KeepRates(self._keep(middle)), lengths) < share:
                mild = middle
            else:
                hard = middle
        return hard

    def _keep(self, halvings: float) -> tuple[int, ...]:
        return tuple(round(WHOLE * 0.5 ** (halvings * (block / self.depth) ** self.steepness)) for block in self.blocks)

    def _is_valid(self) -> bool:
        return (
            all(type(number) is int and number > 0 for number in (self.depth, self.floor, *self.blocks))
            and list(self.blocks) == sorted(set(self.blocks))
            and max(self.blocks, default=self.depth) < self.depth
            and 0 < self.share <= MAX_SKIPPED_SHARE
            and 0 < self.steepness < 10
            and isinstance(self.is_default, bool)
            and self.merge_method in MERGE_METHODS
        )
