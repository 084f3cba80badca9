"""What a patched model's config says about it: the `dropaut` entry of config.json."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from ..config import DropAutConfig
from ..errors import DropAutError
from .sites import Site

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Discovered:
    """The sites found in one model class that has no table row, and that class's prefix for its backbone."""

    architecture: str
    prefix: str
    sites: tuple[Site, ...]


@dataclass(frozen=True)
class Record:
    """Attributes:
    settings: What the model was patched with. None if it only holds scale vectors.
    scale_sites: Sites that were added to hold a scale vector.
    discovered: None if the sites come from the table.
    changes_inference: Whether the stock class would predict differently from the same weights.
    """

    settings: DropAutConfig | None = None
    scale_sites: tuple[str, ...] = ()
    discovered: Discovered | None = None
    changes_inference: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **_as_json(asdict(self))}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        version = saved.get("format_version")
        if not isinstance(version, int) or version < 1:
            raise DropAutError("The config's 'dropaut' entry has no valid format_version. Restore the original file.")
        if version > FORMAT_VERSION:
            raise DropAutError(
                f"This model was saved in format version {version}, which is newer than the {FORMAT_VERSION} "
                "that this release reads. Upgrade hf_dropaut."
            )
        settings, found = saved["settings"], saved["discovered"]
        if found:
            sites = tuple(Site(**{**site, "source": tuple(site["source"])}) for site in found["sites"])
            found = Discovered(found["architecture"], found["prefix"], sites)
        return cls(
            settings and DropAutConfig(**settings), tuple(saved["scale_sites"]), found, saved["changes_inference"]
        )


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, tuple | list) else value
