"""`dropaut.safetensors`: what a stock model's folder keeps of the patched model that it was exported from.

| Entry | Content |
| --- | --- |
| `SITE.rate`, `SITE.scale` | Each element site's mean drop rate and scale vector, for people to read |
| `patched.NAME` | Our modules' tensors, and the weights that a vector was folded into, as they were before |
| metadata `hf_dropaut` | JSON: `format_version`, the config's `record`, the `folded` names, `weights_checksum` |

Folding cannot be undone by division, since a vector may hold zeros. A file without the metadata is only for reading.
"""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from ..errors import DropAutError
from ..layers import named_layers
from ..patching.classes import become_patched
from ..patching.configs import PatchedConfig, note_changes, read_record
from ..patching.given_rates import obey_given_rates
from ..patching.migrations.format_3 import folded_checksum
from ..patching.models import install_recorded, refresh_guards
from ..patching.record import FORMAT_VERSION, Record
from .checksum import has_same_weights, weights_checksum
from .files import LOCATION_OPTIONS, fetch, loading

LEARNED_FILE = "dropaut.safetensors"
_METADATA_KEY = "hf_dropaut"
_PREFIX = "patched."


@dataclass(frozen=True)
class Learned:
    """The difference between a patched model and its export.

    Attributes:
        site_tensors: Levels, AD networks and scale vectors, by their names in the patched model.
        unfolded: The weights that the export changed, as the patched model has them.
        folded_checksum: Of those weights in the export. Only format 3 has it, in place of one of all the weights.
    """

    record: Record
    site_tensors: Mapping[str, Tensor]
    unfolded: Mapping[str, Tensor]
    folded_checksum: str | None

    @classmethod
    def beside(cls, name: str, *, if_unknown: str | None = None, **location: Any) -> Self | None:
        """Read what lies beside a model that has been loaded. None if there is nothing, or it is for other weights."""
        path = fetch(name, LEARNED_FILE, if_unknown=if_unknown, **location)
        saved = path and read_metadata(path)
        if path is None or not saved:
            return None
        with loading(str(path)), safe_open(path, "pt") as file:
            if has_same_weights(path.parent, saved.get("weights_checksum")) is False:
                _warn_of_other_weights(name)
                return None
            keys = [key for key in file.keys() if key.startswith(_PREFIX)]  # noqa: SIM118
            tensors = {key.removeprefix(_PREFIX): file.get_tensor(key) for key in keys}
            unfolded = {key: tensors.pop(key) for key in saved["folded"]}
            return cls(Record.from_dict(saved["record"]), tensors, unfolded, saved.get("checksum"))

    def fits(self, stock: PreTrainedModel) -> bool:
        """Whether the model was loaded as it was saved: not under a new head, and not quantised."""
        state = stock.state_dict()
        if any(key not in state or state[key].shape != tensor.shape for key, tensor in self.unfolded.items()):
            return False
        if not all(state[key].is_floating_point() for key in self.unfolded):
            return False
        return self.folded_checksum is None or self.folded_checksum == folded_checksum(state, self.unfolded)

    def restore(self, stock: PreTrainedModel, overrides: Mapping[str, Any] | None = None) -> None:
        """Turn the export back into the model that it came from, in place."""
        self._patch(stock, {**self.site_tensors, **self.unfolded}, overrides or {})

    def carry_over(self, stock: PreTrainedModel, overrides: Mapping[str, Any] | None = None) -> None:
        """Give the export its sites back for more training, maybe under a new head. Scale vectors stay folded in."""
        tensors = {key: tensor for key, tensor in self.site_tensors.items() if not key.endswith(".scale")}
        self._patch(stock, tensors, overrides or {})

    def _patch(self, model: PreTrainedModel, tensors: Mapping[str, Tensor], overrides: Mapping[str, Any]) -> None:
        """`overrides` are the changes to the config that the model was loaded with. Rates among them are obeyed."""
        become_patched(model, self.record)
        note_changes(model.config, overrides)
        install_recorded(model)
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        fitting = {key: tensor for key, tensor in tensors.items() if shapes.get(key) == tensor.shape}
        model.load_state_dict(fitting, strict=False)
        obey_given_rates(model)
        refresh_guards(model)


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
    with loading(str(path)), safe_open(path, "pt") as file:
        saved = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
        if saved and saved["format_version"] > FORMAT_VERSION:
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
    save_file(copies, folder / LEARNED_FILE, {_METADATA_KEY: json.dumps(saved)})


def _warn_of_other_weights(name: str) -> None:
    warnings.warn(f"{name}: {LEARNED_FILE} was written for other weights, so it is not used.", stacklevel=4)
