"""The folder of a finished model."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_dropaut.errors import DropAutError
from hf_dropaut.inference.export import CannotFoldError, export_plain
from hf_dropaut.patching.configs import PatchedConfig
from hf_dropaut.saved.checksum import file_hash, has_same_weights, weights_checksum
from hf_dropaut.saved.files import fetch
from hf_dropaut.saved.learned import LEARNED_FILE, restore_learned, save_learned

from .. import migrations
from ..reporting.card import build_card, default_name, loading_note, needs_package
from ..reporting.card_updates import copy_card
from ..reporting.onnx_section import write_onnx_section
from ..reporting.plots import PLOTS
from ..tasks import Task, load_trained
from .ownership import RESULTS_FILE, check_ours, written_by_us
from .sentence_transformers import SETTINGS_FILES

CARD_FILE = "README.md"
HISTORY_FILE = "history.json"
_MODEL_FILES = (RESULTS_FILE, "config.json", "model.safetensors", CARD_FILE, LEARNED_FILE)
# Transformers and serving engines read these wherever they find them, so another model's would be taken for ours.
INPUT_FILES = (
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*",
    "processor_config.json",
    "generation_config.json",
    *SETTINGS_FILES,
    "onnx/*.onnx",
    "onnx/*.onnx[._]data",
)
_CHECKSUM = "weights_checksum"


def check_replaceable(folder: Path, *, overwrite: bool) -> None:
    check_ours(folder, _MODEL_FILES)
    if (folder / ADAPTER_CONFIG_NAME).exists():
        raise DropAutError(
            f"{folder} holds a PEFT adapter, which Transformers would load on top of this model. Choose another folder."
        )
    ours = written_by_us(folder)
    for path in (path for pattern in INPUT_FILES for path in folder.glob(pattern)):
        if path.relative_to(folder).as_posix() not in ours:
            raise DropAutError(f"{path} is another model's, and would be loaded with this one. Move it elsewhere.")
    if not overwrite and (found := next((name for name in _MODEL_FILES if (folder / name).exists()), None)):
        raise DropAutError(f"{folder} already holds a {found}. Choose another folder, or pass --overwrite_output_dir.")


def check_run_folder(folder: Path, processor: Any, *others: str) -> None:
    """Refuse a folder in which any file that a run writes is not ours."""
    with tempfile.TemporaryDirectory() as scratch:
        processor.save_pretrained(scratch)
        check_ours(folder, [*(path.name for path in Path(scratch).iterdir()), *PLOTS, HISTORY_FILE, *others])


def plain_if_foldable(model: PreTrainedModel) -> PreTrainedModel | None:
    try:
        return export_plain(model)
    except CannotFoldError as error:
        warnings.warn(f"{error.cause} The model stays patched, and needs hf_dropaut to load.", stacklevel=2)
        return None


def write_model_folder(
    folder: Path,
    task: Task,
    model: PreTrainedModel,
    processor: Any,
    results: Mapping[str, Any],
    *,
    plain: PreTrainedModel | None,
    card: Path | None = None,
    repo: str | None = None,
    licence: str | None = None,
) -> None:
    """Save `model`, or its export `plain` with what that lacks beside it.

    The card is a copy of `card`, or else a new one that shows whichever plots the folder holds.
    """
    results = {**results, "license": licence} if licence else results
    saved = model if plain is None else plain
    saved.save_pretrained(folder)
    processor.save_pretrained(folder)
    if plain is not None and isinstance(model.config, PatchedConfig):
        save_learned(folder, model, plain, results.get("drop_rates", {}))
    note = loading_note(saved, has_learned_file=(folder / LEARNED_FILE).is_file())
    options: dict[str, Any] = {"note": note, "needs_package": needs_package(saved), "repo": repo}
    if card:
        copy_card(card, folder / CARD_FILE, name=default_name(model, results), licence=licence, **options)
    else:
        plots = {name: caption for name, caption in PLOTS.items() if (folder / name).is_file()}
        build_card(task, model, processor, results, plots, **options).save(folder / CARD_FILE)
    write_onnx_section(folder / CARD_FILE, task, model.config, processor, results, repo)
    if results.keys() & {"run", "fit_skipping", "onnx"}:
        write_results(folder, results, folder)


def write_results(target: Path, results: Mapping[str, Any], described: Path) -> None:
    """Write results.json into `target`, with the checksums of the model in the folder `described`."""
    results = {**results, _CHECKSUM: weights_checksum(described)}
    results.pop("learned_checksum", None)
    if (described / LEARNED_FILE).is_file():
        results["learned_checksum"] = file_hash(described / LEARNED_FILE)
    (target / RESULTS_FILE).write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


def load_with_sites(name: str) -> tuple[Task, Any, Any]:
    """As `load_trained`. A stock model of ours gets back its AD networks, rates and scale vectors."""
    task, model, processor = load_trained(name)
    restore_learned(model, name, {})
    return task, model, processor


def require_same_weights(name: str, results: Mapping[str, Any], flag: str) -> None:
    """Refuse `flag`, which relies on the run's scores, unless they are of the weights that were loaded."""
    path = fetch(name, RESULTS_FILE)
    is_same = path and has_same_weights(path.parent, results.get(_CHECKSUM))
    if is_same is None:
        warnings.warn(f"{name} does not record which weights were scored. {flag} assumes these.", stacklevel=2)
    elif not is_same:
        raise DropAutError(
            f"{name}: the scores that {flag} needs were made with other weights. "
            "Score these with hf-dropaut train, or a classifier with hf-dropaut scale."
        )


def describes_other_weights(folder: Path) -> bool:
    """Whether the weights were replaced after the run's results, card and plots were written. If so, warn."""
    results = read_results(folder)
    is_stale = bool(results) and has_same_weights(folder, results.get(_CHECKSUM)) is False
    if is_stale:
        warnings.warn(f"{folder}: its scores, card and plots are of other weights, and are left out.", stacklevel=2)
    return is_stale


def read_results(folder: Path) -> dict[str, Any]:
    """The results of the command that wrote this folder. Empty for a model that was saved some other way."""
    path = folder / RESULTS_FILE
    results = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    if "run" in results and "drop_rates" in results:
        return migrations.results(results)
    return results if _CHECKSUM in results else {}


def fetch_results(name: str) -> dict[str, Any]:
    """The same for a folder or a Hub id."""
    path = fetch(name, RESULTS_FILE)
    return read_results(path.parent) if path else {}
