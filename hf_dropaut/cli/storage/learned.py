"""`dropaut.safetensors`: what a stock model's folder keeps of the patched model that it was exported from.

| Entry | Content |
| --- | --- |
| `SITE.rate`, `SITE.scale` | Each element site's mean drop rate and scale vector, for people to read |
| `patched.NAME` | The sites' tensors, and the weights that a vector was folded into, as they were before |
| metadata `hf_dropaut` | JSON: `format_version`, the patched config's `record`, and a checksum of the folded weights |

Folding cannot be undone by division, since a vector may hold zeros. Earlier releases wrote the first row alone.
"""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from safetensors.torch import save, save_file
from torch import Tensor
from transformers import PreTrainedModel

from hf_dropaut.errors import DropAutError
from hf_dropaut.inference import drop_rates
from hf_dropaut.layers import named_layers
from hf_dropaut.patching.classes import become_patched
from hf_dropaut.patching.configs import PatchedConfig, read_record
from hf_dropaut.patching.models import install_recorded, refresh_guards
from hf_dropaut.patching.record import Record

from ..data.processors import loading
from ..tasks import Task, load_trained

LEARNED_FILE = "dropaut.safetensors"
FORMAT_VERSION = 3
_METADATA_KEY = "hf_dropaut"
_PREFIX = "patched."


@dataclass(frozen=True)
class Learned:
    """The difference between a patched model and its export.

    Attributes:
        site_tensors: Levels, AD networks and scale vectors, by their names in the patched model.
        unfolded: The weights that the export changed, as the patched model has them.
        checksum: Of those weights in the export.
    """

    record: Record
    site_tensors: Mapping[str, Tensor]
    unfolded: Mapping[str, Tensor]
    checksum: str

    @classmethod
    def beside(cls, name: str) -> Self | None:
        """What lies beside the model in a folder or a Hub repository, if anything."""
        with loading(f"{name}/{LEARNED_FILE}" if Path(name, LEARNED_FILE).is_file() else name):
            path = _find(name)
            if path is None:
                return None
            with safe_open(path, "pt") as file:
                saved = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
                if saved is None:
                    return None
                if saved["format_version"] > FORMAT_VERSION:
                    raise DropAutError(
                        f"{name} has the newer format version {saved['format_version']}. Upgrade hf_dropaut."
                    )
                keys = [key for key in file.keys() if key.startswith(_PREFIX)]  # noqa: SIM118
                tensors = {key.removeprefix(_PREFIX): file.get_tensor(key) for key in keys}
            unfolded = {key: tensors.pop(key) for key in saved["folded"]}
            return cls(Record.from_dict(saved["record"]), tensors, unfolded, saved["checksum"])

    def belongs_to(self, stock: PreTrainedModel) -> bool:
        """False if another program has since saved other weights into the folder."""
        state = stock.state_dict()
        return self.unfolded.keys() <= state.keys() and _checksum(state, self.unfolded) == self.checksum

    def restore(self, stock: PreTrainedModel) -> None:
        """Turn the export back into the model that it came from, in place."""
        self._patch(stock, {**self.site_tensors, **self.unfolded})

    def carry_over(self, stock: PreTrainedModel) -> None:
        """Give the export its sites back for more training, maybe under a new head. Scale vectors stay folded in."""
        self._patch(stock, {key: tensor for key, tensor in self.site_tensors.items() if not key.endswith(".scale")})

    def _patch(self, model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> None:
        become_patched(model, self.record)
        install_recorded(model)
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        fitting = {key: tensor for key, tensor in tensors.items() if shapes.get(key) == tensor.shape}
        model.load_state_dict(fitting, strict=False)
        refresh_guards(model)


def save_learned(folder: Path, patched: PreTrainedModel, plain: PreTrainedModel, rates: Mapping[str, float]) -> None:
    """`rates` are the measured ones. A site without one is listed with its level."""
    before = patched.state_dict()
    after = plain.state_dict()
    folded = [key for key in after if not torch.equal(before[key], after[key])]
    tensors = {_PREFIX + key: tensor for key, tensor in before.items() if key in folded or key not in after}
    rates = {**drop_rates(patched), **rates}
    for site, layer in named_layers(patched).items():
        tensors[f"{site}.rate"] = torch.tensor([rates[site]])
        tensors[f"{site}.scale"] = layer.scale
    saved = {
        "format_version": FORMAT_VERSION,
        "record": read_record(patched.config).to_dict(),
        "folded": folded,
        "checksum": _checksum(after, folded),
    }
    copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    save_file(copies, folder / LEARNED_FILE, {_METADATA_KEY: json.dumps(saved)})


def load_with_sites(name: str) -> tuple[Task, Any, Any]:
    """As `load_trained`. A stock model of ours gets its sites back, with their rates and scale vectors."""
    task, model, processor = load_trained(name)
    learned = None if isinstance(model.config, PatchedConfig) else Learned.beside(name)
    if learned and learned.belongs_to(model):
        learned.restore(model)
    elif learned:
        warnings.warn(f"{name}: {LEARNED_FILE} was written for other weights, so it is not used.", stacklevel=2)
    return task, model, processor


def _find(name: str) -> Path | None:
    if Path(name).is_dir():
        path = Path(name, LEARNED_FILE)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(name, LEARNED_FILE))
    except EntryNotFoundError:
        return None


def _checksum(state: Mapping[str, Tensor], keys: Iterable[str]) -> str:
    return hashlib.sha256(save({key: state[key].to("cpu", torch.float32).contiguous() for key in keys})).hexdigest()
