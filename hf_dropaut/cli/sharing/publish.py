"""A saved model as other people get it: the files of an export, and `push`."""

import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hf_dropaut.errors import DropAutError
from hf_dropaut.patching.configs import PatchedConfig
from hf_dropaut.saved.checksum import file_hash
from hf_dropaut.saved.learned import LEARNED_FILE, read_metadata

from ..reporting.card import check_licence, skipped_share
from ..reporting.plots import PLOTS
from ..storage import folders
from ..storage.disk import needing_room
from ..storage.folders import CARD_FILE, INPUT_FILES, RESULTS_FILE
from ..storage.ownership import written_by_us
from ..storage.sentence_transformers import copy_sentence_transformers_files
from ..tasks import Task
from .hub import Repository, ensure_repo, upload
from .onnx_files import current_onnx_files

# What an earlier model may have left in the repository. Whatever this one does not replace is deleted.
_OUTDATED = (
    *(LEARNED_FILE, RESULTS_FILE, *PLOTS, "model.safetensors*", "model-*-of-*.safetensors"),
    *(*INPUT_FILES, "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "tekken.json"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
)


def push(
    source: Path, repo: str, *, private: bool | None = None, patched: bool = False, licence: str | None = None
) -> Repository:
    """Upload the plain export, or the trainable model if asked or if it cannot be folded.

    `private` is what the user asked for, if anything: see `ensure_repo`.
    """
    if not (source / "config.json").is_file():
        raise DropAutError(f"{source} holds no model. Give the --output_dir of a finished run.")
    check_licence(licence)
    retry = ["hf-dropaut", "push", str(source), repo]
    if private is not None:
        retry.append("--private" if private else "--public")
    if patched:
        retry.append("--patched")
    if licence:
        retry += ["--license", licence]
    advice = f"The model is safe in {source}. To retry: {shlex.join(retry)}"
    repository = ensure_repo(repo, private=private, licence=licence, advice=advice)
    task, model, processor = folders.load_with_sites(str(source))
    plain = None if patched and isinstance(model.config, PatchedConfig) else folders.plain_if_foldable(model)
    with tempfile.TemporaryDirectory() as stage:
        with needing_room(f"a copy in {tempfile.gettempdir()}", f"Free some space, or set TMPDIR. {advice}"):
            write_shared(Path(stage), source, task, model, processor, plain, licence, repository.name)
        upload(Path(stage), repository.name, advice=advice, outdated=_OUTDATED)
    return repository


def write_shared(
    stage: Path, source: Path, task: Task, model: Any, processor: Any, plain: Any, licence: str | None, repo: str | None
) -> None:
    """Files are written afresh or copied by name, so checkpoints, logs and the recipe's paths stay behind."""
    is_current = not folders.describes_other_weights(source)
    copied = [name for name in PLOTS if is_current and (source / name).is_file()]
    if (source / LEARNED_FILE).is_file() and read_metadata(source / LEARNED_FILE) is None:  # it only lists the rates
        copied.append(LEARNED_FILE)
    onnx_files = current_onnx_files(source, model)
    for name in (*copied, *onnx_files):
        (stage / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, stage / name)
    has_card = is_current and CARD_FILE in written_by_us(source) and (source / CARD_FILE).is_file()
    card = source / CARD_FILE if has_card else None
    results = folders.read_results(source) if is_current else {}
    measured = {file["name"]: file["sha256"] for file in results.get("onnx", {}).get("files", ())}
    if measured != {name: file_hash(stage / name) for name in onnx_files if name.endswith(".onnx")}:
        results.pop("onnx", None)
    folders.write_model_folder(
        stage, task, model, processor, results, plain=plain, card=card, repo=repo, licence=licence
    )
    copy_sentence_transformers_files(str(source), stage)
    if plain is not None and skipped_share(model):
        print("Loaded by Transformers alone, these weights read all tokens. To skip tokens, use hf_dropaut.load.")
