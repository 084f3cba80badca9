"""`dropaut.safetensors`: what a stock model's folder keeps of the patched model that it was exported from.

| Entry | Content |
| --- | --- |
| `SITE.rate`, `SITE.scale` | Each element site's mean drop rate and scale vector, for people to read |
| `patched.NAME` | Our modules' tensors, and the weights that a vector was folded into, as they were before |
| metadata `hf_dropaut` | JSON: `format_version`, the config's `record`, the `folded` names, and two checksums |

`weights_checksum` is of the stock weights, and `content_checksum` of all else in this file (from format 5).
Folding cannot be undone by division, since a vector may hold zeros. A file without the metadata is only for reading.
"""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from ..errors import DropAutError, brief, first_few
from ..layers import named_layers
from ..patching.classes import become_patched
from ..patching.configs import PatchedConfig, note_changes, read_record
from ..patching.folding import products_of
from ..patching.given_rates import obey_given_rates
from ..patching.models import install_recorded, refresh_guards
from ..patching.record import FORMAT_VERSION, Record
from .checksum import content_checksum, folded_checksum, has_same_weights, weights_checksum
from .files import LOCATION_OPTIONS, fetch, loading

LEARNED_FILE = "dropaut.safetensors"
_METADATA_KEY = "hf_dropaut"
_PREFIX = "patched."
_CHECKSUM = "content_checksum"
_LAST_FORMAT_WITHOUT_CHECKSUM = 4


@dataclass(frozen=True)
class Learned:
    """The difference between a patched model and its export."""

    path: Path
    record: Record
    site_tensors: Mapping[str, Tensor]  # levels, AD networks and scale vectors, by their names in the patched model
    unfolded: Mapping[str, Tensor]  # the weights that the export changed, as the patched model has them
    folded_checksum: str | None  # of those in the export. Only format 3 has it, in place of one of all the weights.
    is_verified: bool  # whether the file had a checksum of its own content, which matched

    @classmethod
    def beside(cls, name: str, *, if_unknown: str | None = None, **location: Any) -> Self | None:
        """Read what lies beside a model that has been loaded. None if there is nothing, or it is for other weights."""
        path = fetch(name, LEARNED_FILE, if_unknown=if_unknown, **location)
        saved = path and read_metadata(path)
        if path is None or not saved:
            return None
        with _blaming(path):
            stored = load_file(path)
            _check_content(saved, stored)
            tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in stored.items() if key.startswith(_PREFIX)}
            unfolded = {key: tensors.pop(key) for key in saved["folded"]}
            record = Record.from_dict(saved["record"])
        with loading(name):
            if has_same_weights(path.parent, saved.get("weights_checksum")) is False:
                _warn_of_other_weights(name)
                return None
        return cls(path, record, tensors, unfolded, saved.get("checksum"), _CHECKSUM in saved)

    def fits(self, stock: PreTrainedModel) -> bool:
        """Whether the model was loaded as it was saved: not under a new head, not resized, and not quantised."""
        if self.record.size and list(self.record.size) != self.record.describing(stock, ()).size:
            return False
        state = stock.state_dict()
        if any(key not in state or state[key].shape != tensor.shape for key, tensor in self.unfolded.items()):
            return False
        if not all(state[key].is_floating_point() for key in self.unfolded):
            return False
        return self.folded_checksum is None or self.folded_checksum == folded_checksum(state, self.unfolded)

    def restore(self, stock: PreTrainedModel, overrides: Mapping[str, Any] | None = None) -> None:
        """Turn the export back into the model that it came from, in place. Every stored tensor must find its place."""
        state = stock.state_dict()
        exported = {key: state[key].clone() for key in self.unfolded}
        with _blaming(self.path):
            self._add_sites(stock, overrides or {})
        added = {key: tensor for key, tensor in stock.state_dict().items() if key not in state}
        if any(tensor.is_meta for tensor in (exported | added).values()):
            raise DropAutError(
                f"{self.path} cannot be applied to offloaded weights. "
                "Load the model without offloading, or with from_pretrained for the stock weights alone."
            )
        with _blaming(self.path):
            if missing := added.keys() - self.site_tensors.keys():
                raise DropAutError(f"it lacks {first_few(sorted(missing), 3)}")
            unused = stock.load_state_dict({**self.site_tensors, **self.unfolded}, strict=False).unexpected_keys
            has_warned_of_scorers = self.record.skipping and not read_record(stock.config).skipping
            if unused and not has_warned_of_scorers:
                raise DropAutError(f"the model has no place for {first_few(sorted(unused), 3)}")
            if not self.is_verified:
                self._check_folding(stock, exported)
            obey_given_rates(stock)
            refresh_guards(stock)

    def carry_over(self, stock: PreTrainedModel, overrides: Mapping[str, Any] | None = None) -> None:
        """Give the export its sites back for more training, maybe under a new head. Scale vectors stay folded in."""
        self._add_sites(stock, overrides or {})
        shapes = {key: tensor.shape for key, tensor in stock.state_dict().items() if not key.endswith(".scale")}
        fitting = {key: tensor for key, tensor in self.site_tensors.items() if shapes.get(key) == tensor.shape}
        stock.load_state_dict(fitting, strict=False)
        obey_given_rates(stock)
        refresh_guards(stock)

    def _add_sites(self, model: PreTrainedModel, overrides: Mapping[str, Any]) -> None:
        """`overrides` are the changes to the config that the model was loaded with. Rates among them are obeyed."""
        become_patched(model, self.record)
        note_changes(model.config, overrides)
        install_recorded(model)

    @torch.no_grad()
    def _check_folding(self, restored: PreTrainedModel, exported: Mapping[str, Tensor]) -> None:
        """Folding the stored vectors into the stored weights must give the weights of the export."""
        names = {id(tensor): name for name, tensor in restored.named_parameters()}
        refolded = dict(self.unfolded)
        for site, layer in named_layers(restored).items():
            for tensor, factor in products_of(restored, restored, site, layer) if layer.scaled else ():
                if (name := names[id(tensor)]) in refolded:
                    refolded[name] = refolded[name] * factor.cpu()
                elif not torch.equal(tensor * factor.to(tensor.device), tensor):
                    raise DropAutError(f"the scale vector of {site!r} was not folded into the model's weights")
        for name, tensor in exported.items():
            rounding = 4 * max(torch.finfo(one.dtype).eps for one in (tensor, self.unfolded[name]))
            if not torch.allclose(refolded[name].double(), tensor.cpu().double(), rtol=rounding, atol=1e-7):
                raise DropAutError(f"its {name} and its scale vectors do not give the model's weights")


def _check_content(saved: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    needs_checksum = _CHECKSUM in saved or saved["format_version"] > _LAST_FORMAT_WITHOUT_CHECKSUM
    others = {key: value for key, value in saved.items() if key != _CHECKSUM}
    if needs_checksum and saved.get(_CHECKSUM) != content_checksum(tensors, others):
        raise DropAutError("its content does not match its checksum")
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise DropAutError(f"{key} holds NaN or infinity")
        if key.endswith(".scale") and not tensor.any():
            raise DropAutError(f"{key} is all zeros")


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Report any error as damage to this file."""
    try:
        yield
    except Exception as error:
        cause = brief(error if isinstance(error, DropAutError) else repr(error), 400).rstrip(".")
        raise DropAutError(
            f"{path} cannot be loaded, and seems damaged: {cause}. "
            "Copy or download it again, or delete it to use the stock weights alone."
        ) from error


def restore_learned(
    model: PreTrainedModel,
    name: str,
    options: Mapping[str, Any],
    *,
    is_whole: bool = True,
    if_unknown: str | None = None,
) -> None:
    """Give a stock model, which `from_pretrained(name, **options)` loaded, what was learned for its weights.

    `is_whole` says that all of its weights came from there, and none is new. `if_unknown` is as for `fetch`.
    """
    if isinstance(model.config, PatchedConfig):
        return
    location = {key: options[key] for key in LOCATION_OPTIONS if key in options}
    learned = Learned.beside(name, if_unknown=if_unknown, **location)
    if learned and is_whole and learned.fits(model):
        learned.restore(model, options)
    elif learned:
        _warn_of_other_weights(name)


def read_metadata(path: Path) -> dict[str, Any] | None:
    """None for a file of formats 1 and 2, which only lists the rates and the vectors."""
    with _blaming(path), safe_open(path, "pt") as file:
        saved = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
        if not saved and any(key.startswith(_PREFIX) for key in file.keys()):  # noqa: SIM118
            raise DropAutError("its metadata are missing")
        is_newer = saved and saved["format_version"] > FORMAT_VERSION
    if is_newer:
        raise DropAutError(f"{path} has the newer format version {saved['format_version']}. Upgrade hf_dropaut.")
    return saved


def save_learned(folder: Path, patched: PreTrainedModel, plain: PreTrainedModel, rates: Mapping[str, float]) -> None:
    """Write the file beside `plain`, which `folder` already holds. A site with no measured rate lists its level."""
    refresh_guards(patched)
    before = patched.state_dict()
    after = plain.state_dict()
    folded = [key for key in after if not torch.equal(before[key], after[key])]
    tensors = {_PREFIX + key: tensor for key, tensor in before.items() if key in folded or key not in after}
    for site, layer in named_layers(patched).items():
        tensors[f"{site}.rate"] = torch.tensor([rates.get(site, layer.rate)])
        tensors[f"{site}.scale"] = layer.scale
    saved = {
        "format_version": FORMAT_VERSION,
        "record": read_record(patched.config).to_dict(),
        "folded": folded,
        "weights_checksum": weights_checksum(folder),
    }
    copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    saved[_CHECKSUM] = content_checksum(copies, saved)
    save_file(copies, folder / LEARNED_FILE, {_METADATA_KEY: json.dumps(saved)})


def _warn_of_other_weights(name: str) -> None:
    warnings.warn(f"{name}: {LEARNED_FILE} was written for other weights, so it is not used.", stacklevel=4)
