"""Where a model may skip tokens, and how many it keeps there for a given share of its work."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any, Self

DROP, POOL, MERGE, CLUSTER = WAYS = ("drop", "pool", "merge", "cluster")  # stored by their places
WHOLE = 1000  # shares of a row are in thousandths, so that the host and the device count alike
_LEAST_DEFAULT = 0.2  # rows that are too short for this share take little time anyway
_STAGES = 6
_LONG_ROW = 10  # floors


@dataclass(frozen=True)
class Recipe:
    """The default for one kind of input. Its other attributes are as in `Plan`.

    Attributes:
        first_stage: The first cut follows this many sixths of the blocks.
        warm_up: The share of a run that reads all tokens first. A text model needs longer to find what matters.
        ramp: The share of a run over which skipping then grows. Its ever new shapes cost time.
        full_step_every: From then on, one step in this many reads all tokens.
    """

    share: float
    floor: int
    first_stage: int
    warm_up: float
    ramp: float
    full_step_every: int
    way: str
    steepness: float


TEXT = Recipe(
    share=0.55, floor=32, first_stage=1, warm_up=0.15, ramp=0.07, full_step_every=10, way=MERGE, steepness=1.5
)
IMAGES = Recipe(
    share=0.4, floor=8, first_stage=2, warm_up=0.03, ramp=0.0, full_step_every=25, way=CLUSTER, steepness=2.0
)


@dataclass(frozen=True)
class Setting:
    """How hard a model skips.

    Attributes:
        keep: For each site, the thousandths of a row's own length that are left after it.
        way: A skipped token is dropped, pooled with the last kept token, or merged with a kept one that is like it.
            Clustering also prefers to skip a token that has one like it.
    """

    keep: tuple[int, ...] = ()
    way: str = MERGE

    @property
    def skips(self) -> bool:
        return any(keep < WHOLE for keep in self.keep)

    def eased(self, strength: float) -> "Setting":
        """From skipping nothing at strength 0, to this setting at 1."""
        return Setting(tuple(round(WHOLE - strength * (WHOLE - keep)) for keep in self.keep), self.way)


@dataclass(frozen=True)
class Plan:
    """What is fixed when a model gets its networks.

    Attributes:
        depth: The number of blocks.
        blocks: Those that have a site before them.
        floor: The fewest tokens that a row is cut to.
        share: The share of the blocks' work to skip.
        is_default: Whether the user left the share open, so that a lower one may be chosen.
        way: The one that a run trains with.
        steepness: The log of what is kept falls with this power of the depth.
    """

    depth: int
    blocks: tuple[int, ...]
    floor: int
    share: float
    is_default: bool
    way: str = MERGE
    steepness: float = 1.5

    @classmethod
    def of(cls, depth: int, recipe: Recipe, skip_tokens: bool | float) -> Self:
        share = recipe.share if skip_tokens is True else float(skip_tokens)
        first_stage = recipe.first_stage if share <= 0.5 else 1
        blocks = {max(1, depth * stage // _STAGES) for stage in range(first_stage, _STAGES)}
        is_default = skip_tokens is True
        return cls(depth, tuple(sorted(blocks)), recipe.floor, share, is_default, recipe.way, recipe.steepness)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {**saved, "blocks": tuple(saved["blocks"])}
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"blocks": list(self.blocks)}

    def asking(self, skip_tokens: bool | float) -> Self:
        """This plan with the share that a later call asks for, if it names one."""
        return self if isinstance(skip_tokens, bool) else replace(self, share=float(skip_tokens), is_default=False)

    @property
    def ways(self) -> list[str]:
        """Those that are worth a try on a finished model. Clustering does not suit texts."""
        return [way for way in WAYS if way != CLUSTER or way == self.way]

    def count(self, length: int, keep: int) -> int:
        """How many tokens are left of a row."""
        return min(length, max(self.floor, length * keep // WHOLE))

    def skipped(self, setting: Setting, lengths: Sequence[int]) -> float:
        """The share of the blocks' work that is skipped in rows of these lengths. Each token counts once in a block."""
        spans = [end - start for start, end in zip(self.blocks, [*self.blocks[1:], self.depth], strict=True)]
        saved = fmean(
            sum(span * (length - self.count(length, keep)) for span, keep in zip(spans, setting.keep, strict=False))
            for length in lengths
        )
        return saved / (self.depth * max(1.0, fmean(lengths)))

    def setting(self, share: float, lengths: Sequence[int], way: str | None = None) -> Setting:
        """The setting that skips `share` of the work in such rows, or as much of it as the floor allows.

        A default is set for a long row, so that it is not made harder to make up for rows near the floor.
        """
        lengths = [_LONG_ROW * self.floor] if self.is_default else lengths
        way = way or self.way
        mild, hard = 0.0, 128.0
        for _ in range(20):
            middle = (mild + hard) / 2
            if self.skipped(self._at(middle, way), lengths) < share:
                mild = middle
            else:
                hard = middle
        return self._at(hard, way)

    def is_worthwhile(self, setting: Setting, lengths: Sequence[int]) -> bool:
        return self.skipped(setting, lengths) > (_LEAST_DEFAULT if self.is_default else 0)

    def little_to_save(self) -> str:
        return f"there is little to save, since most rows are near or under the {self.floor} tokens that each one keeps"

    def _at(self, halvings: float, way: str) -> Setting:
        depths = (block / self.depth for block in self.blocks)
        return Setting(tuple(round(WHOLE * 0.5 ** (halvings * depth**self.steepness)) for depth in depths), way)
