"""Writing into a user's folder. A command replaces or removes only files that one of ours wrote there."""

import json
import os
import shutil
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hf_dropaut.errors import DropAutError
from hf_dropaut.files import atomic_write
from hf_dropaut.saved.checksum import LEDGER, file_hash, read_ledger

from .disk import check_is_folder

RESULTS_FILE = "results.json"
# A folder without a ledger is known by a mark in one file, and its other files by their names.
_MODEL = "README.md config.json model*.safetensors* dropaut.safetensors tokenizer*.json preprocessor_config.json"
_MODEL += " plots/loss.png plots/rates.png plots/unit_rates.png plots/activations.png plots/scale_vectors.png"
_WITHOUT_LEDGER = (
    (RESULTS_FILE, b'"drop_rates"', f"{_MODEL} {RESULTS_FILE}"),
    ("README.md", b"\n- hf_dropaut\n- dropout\n", _MODEL),
    ("history.json", b'"losses": [{"step"', "history.json recipe.yaml"),
    ("comparison.json", b'"baseline"', "comparison.md comparison.json comparison.png"),
)


def written_by_us(folder: Path) -> dict[str, list[str]]:
    """Return the files that we wrote there, each with the hashes that it may have, if those are known."""
    if (ledger := read_ledger(folder)) is not None:
        return ledger
    globs = [glob for name, mark, globs in _WITHOUT_LEDGER if _holds(folder / name, mark) for glob in globs.split()]
    return {path.relative_to(folder).as_posix(): [] for glob in globs for path in folder.glob(glob)}


def check_ours(folder: Path, names: Collection[str]) -> None:
    """Refuse, before any work is done, to write over a file that is not ours."""
    ours = written_by_us(folder)
    for name in sorted(names):
        check_is_folder((folder / name).parent)
        if os.path.lexists(folder / name) and name not in ours:
            raise DropAutError(
                f"{folder / name} was not written by hf-dropaut, which would replace it. "
                "Move it, or choose another folder."
            )


def check_not_replaced(folder: Path, inputs: Collection[str | None], model: str | None = None) -> None:
    """Refuse a run whose model or data would go with the earlier run in `folder`."""
    ours, root = written_by_us(folder), folder.resolve()
    for path in (Path(name).resolve() for name in inputs if name and Path(name).exists()):
        inside = path.relative_to(root) if path.is_relative_to(root) else None
        if inside is None:
            continue
        is_checkpoint = any((root / part / "progress.json").is_file() for part in (inside, *inside.parents[:-1]))
        if is_checkpoint or inside.as_posix() in ours or (path == root and model and Path(model).resolve() == root):
            raise DropAutError(f"{path} is an input, and this run would replace it. Choose another --output_dir.")


@contextmanager
def staged(folder: Path, *, replaces_all: bool = True) -> Iterator[Path]:
    """Write files aside, and move them in when all are whole. The results go last: they mark a finished run.

    With `replaces_all`, our other files in the folder go, since they describe the model that was there.
    """
    stage = folder / ".staged"
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir(parents=True)
    try:
        yield stage
        follow_umask(stage)
        files = sorted(filter(Path.is_file, stage.rglob("*")), key=lambda path: path.name == RESULTS_FILE)
        new = {path.relative_to(stage).as_posix(): [file_hash(path)] for path in files}
        check_ours(folder, new)
        old = written_by_us(folder)
        outdated = [name for name in old if name in new or replaces_all]
        for name in outdated:
            _keep_if_edited(folder / name, old[name])
        # A crash while the files move leaves each in its old or its new version, and the ledger must know both.
        either = {name: hashes + new.get(name, []) if hashes else [] for name, hashes in old.items()}
        _write_ledger(folder, new | either)
        for name in new:
            (folder / name).parent.mkdir(exist_ok=True)
            (stage / name).replace(folder / name)
        for name in set(outdated) - new.keys():
            (folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                (folder / name).parent.rmdir()  # if that left a subfolder empty
        _write_ledger(folder, {name: hashes for name, hashes in old.items() if name not in outdated} | new)
    finally:
        shutil.rmtree(stage)


def follow_umask(folder: Path) -> None:
    """Give files the usual permissions: safetensors writes them for their owner alone."""
    umask = os.umask(0o077)
    os.umask(umask)
    for path in filter(Path.is_file, folder.rglob("*")):
        with suppress(OSError):  # some network and FUSE mounts keep no permissions
            path.chmod(0o666 & ~umask)


def _holds(path: Path, mark: bytes) -> bool:
    return path.is_file() and mark in path.read_bytes()


def _keep_if_edited(path: Path, hashes: list[str]) -> None:
    if hashes and path.is_file() and file_hash(path) not in hashes:
        names = (path.with_name(f"{path.name}.edited{number or ''}") for number in range(10**6))
        copy = next(name for name in names if not name.exists())
        shutil.copyfile(path, copy)
        warnings.warn(f"{path} had been edited. That version is kept as {copy.name}.", stacklevel=2)


def _write_ledger(folder: Path, ledger: dict[str, list[str]]) -> None:
    with atomic_write(folder / LEDGER) as draft:
        draft.write_text(json.dumps(ledger, indent=1), encoding="utf-8")
