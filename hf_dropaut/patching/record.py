"""What a patched model's config says about it: the `dropaut` entry of config.json."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from ..errors import DropAutError
from ..layers.config import DropAutConfig
from ..sites.families import family_of
from ..sites.finding import patchable_sites, required_sites
from ..sites.modules import lookup
from ..sites.resolve import backbone_path, head_names
from ..sites.site import SCALE_ONLY, Site, numbered, with_roles
from ..skipping import SkipConfig
from .migrations import format_1

FORMAT_VERSION = 5


@dataclass(frozen=True)
class Record:
    """How a model was patched, in enough detail to patch it in the same way when it is loaded."""

    settings: DropAutConfig | None = None  # None if it has only scale vectors or token scorers
    sites: tuple[Site, ...] = ()  # all of the model's. Empty in a config that no model has been built from.
    architecture: str = ""  # the class that the sites are those of
    prefix: str = ""  # what the paths in its backbone start with
    size: Sequence[int | None] = ()  # its width and depth
    discovered: bool = False  # whether the sites were found by running it, and not from the table or the conventions
    changes_inference: bool = False  # whether the stock class would predict differently from the same weights
    skipping: SkipConfig | None = None  # where its token scorers are, if it has any

    def describing(self, model: Any, sites: Sequence[Site]) -> Self:
        name, prefix, size = _identity(model)
        return replace(self, sites=tuple(sites), architecture=name, prefix=prefix, size=size)

    def to_dict(self) -> dict[str, Any]:
        defaults = {field.name: field.default for field in fields(Site) if field.name != "kind"}
        saved = {"format_version": FORMAT_VERSION, **asdict(self)}
        saved["skipping"] = self.skipping and self.skipping.to_dict()
        saved["sites"] = [{k: v for k, v in site.items() if v != defaults.get(k, ...)} for site in saved["sites"]]
        return json.loads(json.dumps(saved))

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], model: Any = None) -> Self:
        """Version 1 has no list of sites, so it gives them only for a `model`."""
        version = saved.get("format_version")
        if not isinstance(version, int) or version < 1:
            raise DropAutError("The config's 'dropaut' entry has no valid format_version. Restore the original file.")
        if version > FORMAT_VERSION:
            raise DropAutError(
                f"This model was saved in format version {version}, which is newer than the {FORMAT_VERSION} "
                "that this release reads. Upgrade hf_dropaut."
            )
        saved = format_1.record(saved, model) if version == 1 else saved
        values = {field.name: saved[field.name] for field in fields(cls) if field.name in saved}
        values["settings"] = values["settings"] and DropAutConfig(**values["settings"])
        values["sites"] = tuple(map(_site_from, values["sites"]))
        values["skipping"] = values.get("skipping") and SkipConfig.from_dict(values["skipping"])
        record = cls(**values)
        return record.describing(model, record.sites) if record.sites and not record.architecture else record

    def sites_of(self, model: Any) -> list[Site]:
        """The recorded sites. The table is read only for what was not recorded: another task head, or another size."""
        name, prefix, size = _identity(model)
        scale_sites = [site.name for site in self.sites if site.role == SCALE_ONLY]
        if not self.discovered and (not self.sites or size != list(self.size)):
            return with_roles(required_sites(model), self.settings, family_of(model), scale_sites)
        sites = list(self.sites)
        if name != self.architecture:
            heads = [] if self.discovered else [*head_names(model), "embeddings.token"]  # these differ by task
            moved = (site.moved(self.prefix, prefix) for site in sites if site.name not in heads)
            added = [site for site in patchable_sites(model) if site.name in heads]
            sites = [*filter(None, moved), *with_roles(added, self.settings, family_of(model), scale_sites)]
        sites.sort(key=lambda site: site.place != "embedding")
        return numbered(site for site in sites if lookup(model, site.path) is not None)


def _site_from(saved: Mapping[str, Any]) -> Site:
    values: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()}
    return Site(**values)


def _identity(model: Any) -> tuple[str, str, list[int | None]]:
    prefix = path + "." if (path := backbone_path(model)) else ""
    size = [getattr(model.config, name, None) for name in ("hidden_size", "num_hidden_layers")]
    return getattr(model, "stock_class", type(model)).__name__, prefix, size
