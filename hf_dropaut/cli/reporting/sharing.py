"""`export` and `push`: a saved model as other people get it."""

import shlex
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from hf_dropaut.errors import DropAutError
from hf_dropaut.inference import drop_rates
from hf_dropaut.inference.export import CannotFoldError, export_plain
from hf_dropaut.layers import named_layers

from ..tasks import Task, load_trained
from .card import check_licence
from .folders import PLOTS, RESULTS_FILE, check_replaceable, read_results, write_model_folder
from .hub import ensure_repo, upload
from .ownership import staged

LEARNED_FILE = "dropaut.safetensors"
_OUTDATED = (LEARNED_FILE, RESULTS_FILE, *PLOTS, "model.safetensors*", "model-*-of-*.safetensors")


def export(source: Path, target: Path, *, overwrite: bool = False, licence: str | None = None) -> None:
    """Write the plain export of the model in `source`, with its processor, card and plots."""
    if target.resolve() == source.resolve():
        raise DropAutError("Exporting into the model's own folder would lose its AD networks. Choose another folder.")
    check_replaceable(target, overwrite=overwrite)
    check_licence(licence)
    trained = load_trained(str(source))
    plain = export_plain(trained[1])
    with staged(target) as stage:
        _write(stage, source, *trained, plain, None, licence)


def push(source: Path, repo: str, *, private: bool = False, patched: bool = False, licence: str | None = None) -> str:
    """Upload the plain export, or the trainable model if asked or if it cannot be folded. Returns the address."""
    if not (source / "config.json").is_file():
        raise DropAutError(f"{source} holds no model. Give the --output_dir of a finished run.")
    check_licence(licence)
    retry = shlex.join(
        [
            "hf-dropaut",
            "push",
            str(source),
            repo,
            *["--private"] * private,
            *["--patched"] * patched,
            *["--license", str(licence)] * bool(licence),
        ]
    )
    advice = f"The model is safe in {source}. To retry: {retry}"
    repo = ensure_repo(repo, private=private, advice=advice)
    task, model, processor = load_trained(str(source))
    try:
        plain = None if patched else export_plain(model)
    except CannotFoldError as error:
        plain = None
        warnings.warn(f"{error.cause} Pushing the patched model, which needs hf_dropaut to load.", stacklevel=2)
    with tempfile.TemporaryDirectory() as stage:
        _write(Path(stage), source, task, model, processor, plain, repo, licence)
        return upload(Path(stage), repo, advice=advice, outdated=_OUTDATED)


def _write(
    stage: Path, source: Path, task: Task, model: Any, processor: Any, plain: Any, repo: str | None, licence: str | None
) -> None:
    """Files are written afresh or copied by name, so checkpoints, logs and the recipe's paths stay behind."""
    results, layers = read_results(source), named_layers(model)
    for name in PLOTS:
        if (source / name).is_file():
            (stage / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, stage / name)
    if plain is not None and layers:
        rates = drop_rates(model) | results.get("drop_rates", {})
        learned = {f"{name}.rate": torch.tensor([rates[name]]) for name in layers}
        save_file(learned | {f"{name}.scale": layer.scale for name, layer in layers.items()}, stage / LEARNED_FILE)
    write_model_folder(stage, task, model, processor, results, plain=plain, repo=repo, licence=licence)
