"""Checkpoints that are either whole or absent."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import load
from safetensors.torch import load_file, save_file

from hf_dropaut.errors import DropAutError
from hf_dropaut.methods.states import Tensors, save_tensors

from .. import migrations
from ..storage.disk import needing_room
from ..storage.ownership import follow_umask

FORMAT_VERSION = 4
PARTIAL = ".partial"
RESUME_WITH_ROOM = "Free some space, and run the same command with --resume_from_checkpoint latest."
# Keys of a run's identity.
DATA_CONTENT = "a digest of the data"
GIVEN = "the settings that were not left at their defaults"
_STARTED = ".started"  # marks the folder of a run that may have no checkpoint yet
_TRAINING_STATE = "training_state"
_PROGRESS, _BEST = "progress.json", "best.safetensors"
_NAME, _ATTEMPT = re.compile(r"checkpoint-(\d+)"), re.compile(r"unfinished-(\d+)")


@dataclass
class Progress:
    """What a run knows besides its tensors. The step decides the data position."""

    step: int = 0
    seconds: float = 0.0
    steering: dict[str, Any] = field(default_factory=dict)  # the methods' state
    best: dict[str, float] | None = None  # the entry of `validation` whose weights are kept
    validation: list[dict[str, float]] = field(default_factory=list)
    rates: list[dict[str, Any]] = field(default_factory=list)

    def best_metrics(self) -> dict[str, float]:
        return {name: value for name, value in (self.best or {}).items() if name not in ("step", "epoch")}


def checkpoints_in(folder: Path) -> list[Path]:
    """Ours, oldest first. Other programs use the same names."""
    found = {int(match[1]): path for path in folder.glob("checkpoint-*") if (match := _NAME.fullmatch(path.name))}
    return [
        found[step] for step in sorted(found) if (found[step] / _PROGRESS).is_file() and (found[step] / _BEST).is_file()
    ]


def attempts_in(folder: Path) -> list[Path]:
    """The folders of runs that began while `folder` held another's work, oldest first."""
    found = {int(match[1]): path for path in folder.glob("unfinished-*") if (match := _ATTEMPT.fullmatch(path.name))}
    attempts = [found[number] for number in sorted(found)]
    return [path for path in attempts if (path / _STARTED).is_dir() or checkpoints_in(path)]


def work_folder(folder: Path, resumed: Path | None, inner: str, *, is_finished: bool) -> Path:
    """Where a run's checkpoints go. Whatever `folder` and its subfolder `inner` hold stays until the run is whole."""
    home = resumed and resumed.resolve().parent
    attempts = attempts_in(folder)
    if attempts and (attempts[-1].resolve() == home or not checkpoints_in(attempts[-1])):
        return attempts[-1]
    others = {*folder.glob("checkpoint-*"), *checkpoints_in(folder / inner)}
    if home == folder.resolve():
        others -= {*checkpoints_in(folder), *checkpoints_in(folder / inner)}
    if not (is_finished or others or attempts):
        return folder
    numbers = (int(match[1]) for path in folder.iterdir() if (match := _ATTEMPT.fullmatch(path.name)))
    return folder / f"unfinished-{max(numbers, default=0) + 1}"


@contextmanager
def as_latest_run(work: Path, folder: Path, resumed: Path | None) -> Iterator[None]:
    """From now on "latest" means the run in `work`, even before its first checkpoint, unless the run is refused."""
    latest = _latest(folder)
    goes_on = resumed is not None and latest is not None and resumed.resolve().parent == latest.resolve().parent
    if work == folder or goes_on or work.exists():
        yield
        return
    (work / _STARTED).mkdir(parents=True)
    try:
        yield
    except DropAutError as error:
        if RESUME_WITH_ROOM not in str(error) and not checkpoints_in(work):
            shutil.rmtree(work, ignore_errors=True)
        raise


def promote(work: Path, folder: Path, inner: str) -> None:
    """The run is whole: its checkpoints replace those of earlier runs, also in the subfolder `inner`."""
    for place in [place for place in (*attempts_in(folder), folder) if place != work]:
        for checkpoint in (*checkpoints_in(place / inner), *checkpoints_in(place)):
            remove(checkpoint)
    for checkpoint in (*checkpoints_in(work / inner), *checkpoints_in(work)):
        if not (target := folder / checkpoint.relative_to(work)).exists():
            target.parent.mkdir(exist_ok=True)
            checkpoint.rename(target)
        elif work != folder:  # another program's checkpoint has that name
            remove(checkpoint)
    for place in folder.glob("unfinished-*"):
        for empty in (place / _STARTED, place / inner, place) if _ATTEMPT.fullmatch(place.name) else ():
            with suppress(OSError):
                empty.rmdir()


def find_checkpoint(request: str | None, output_dir: Path) -> Path | None:
    """What --resume_from_checkpoint names. "latest" may find nothing, so that one command both starts and resumes."""
    if request is None:
        return None
    if request.lower() in ("latest", "true"):
        return _latest(output_dir)
    path = Path(request)
    if found := path if (path / _PROGRESS).is_file() else _latest(path):
        return found
    if path.resolve() == output_dir.resolve():
        return None
    raise DropAutError(
        f"--resume_from_checkpoint {request} holds no checkpoint. Give a checkpoint-N folder, or latest."
    )


def _latest(folder: Path) -> Path | None:
    return next(reversed(checkpoints_in([folder, *attempts_in(folder)][-1])), None)


def _read(checkpoint: Path) -> dict[str, Any]:
    try:
        saved = json.loads((checkpoint / _PROGRESS).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise DropAutError(f"{checkpoint} is damaged ({error}). Resume from an earlier checkpoint.") from None
    if saved["format_version"] > FORMAT_VERSION:
        raise DropAutError(f"{checkpoint} has the newer format version {saved['format_version']}. Upgrade hf_dropaut.")
    return migrations.checkpoint(saved)


def flags_of(checkpoint: Path, *, only_defaults: bool) -> dict[str, Any]:
    """The run's flags, or only those that it was not given. Older checkpoints do not say which those are."""
    identity = _read(checkpoint)["identity"]
    flags = {name.removeprefix("--"): value for name, value in identity.items()}
    return {name: value for name, value in flags.items() if not (only_defaults and name in identity.get(GIVEN, ()))}


def read_progress(checkpoint: Path, identity: dict[str, Any]) -> Progress:
    """The checkpoint's progress, if it was made by a run with the same `identity`."""
    saved = _read(checkpoint)
    for name, then in saved["identity"].items():
        if name == DATA_CONTENT and identity[name] != then:
            raise DropAutError(
                f"The training or validation data have changed since {checkpoint} was made. "
                "Restore them, or start again with --overwrite_output_dir."
            )
        if name in identity and name != GIVEN and identity[name] != then:
            raise DropAutError(
                f"{checkpoint} was made with {name} = {then}, but this run has {identity[name]}. "
                "Resume with the original flags and data, or start again with --overwrite_output_dir."
            )
    return Progress(**saved["progress"])


def remove(folder: Path) -> None:
    """Rename first, so that no half-deleted checkpoint is ever seen."""
    doomed = folder.with_name(".deleted")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


@dataclass
class Checkpoints:
    """The checkpoints of one run.

    Unless `is_model`, as with LoRA, the tensors have other names than the model's class expects. They then lie in a
    subfolder, since that class would skip them all and start from random weights.
    """

    accelerator: Accelerator
    folder: Path
    identity: dict[str, Any]
    keep: int
    is_model: bool = True

    def save(self, progress: Progress, best_weights: Tensors, of_methods: dict[str, Tensors], *companions: Any) -> Path:
        """Write weights, levels, optimiser, schedule and each process's random state aside, then rename.

        The `companions`, a config and a processor, make the checkpoint load as a model.
        """
        partial, final = self.folder / PARTIAL, self.folder / f"checkpoint-{progress.step}"
        if self.accelerator.is_main_process:
            shutil.rmtree(partial, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        try:
            with needing_room(final, RESUME_WITH_ROOM):
                self._write(partial, progress, best_weights, of_methods, companions)
        except DropAutError:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        if self.accelerator.is_main_process:
            if final in checkpoints_in(self.folder):
                remove(final)
            partial.rename(final)
            # Later steps than this one are left from before a resume, and "latest" must not find them.
            found = checkpoints_in(self.folder)
            position = found.index(final) + 1
            for stale in found[:position][: -self.keep] + found[position:]:
                remove(stale)
        self.accelerator.wait_for_everyone()
        return final

    def _write(
        self, folder: Path, progress: Progress, best_weights: Tensors, of_methods: dict[str, Tensors], companions: Any
    ) -> None:
        self.accelerator.save_state(str(folder if self.is_model else folder / _TRAINING_STATE))
        self.accelerator.wait_for_everyone()
        if not self.accelerator.is_main_process:
            return
        for companion in companions:
            companion.save_pretrained(folder)
        save_file(best_weights, folder / _BEST)
        save_tensors(folder, of_methods)
        state = {"format_version": FORMAT_VERSION, "identity": self.identity, "progress": asdict(progress)}
        (folder / _PROGRESS).write_text(json.dumps(state), encoding="utf-8")
        follow_umask(folder)
        flush(folder)

    def load(self, checkpoint: Path) -> Tensors:
        """Restore the training state, and return the best epoch's weights."""
        state = checkpoint / _TRAINING_STATE if (checkpoint / _TRAINING_STATE).is_dir() else checkpoint
        try:
            load(state / f"random_states_{self.accelerator.process_index}.pkl")  # Accelerate ignores a failure
            self.accelerator.load_state(str(state))
            # Copies, since Windows cannot remove a checkpoint while a tensor is mapped from it.
            return {name: tensor.clone() for name, tensor in load_file(checkpoint / _BEST).items()}
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error)[:200]}"
            raise DropAutError(f"{checkpoint} is damaged ({cause}). Resume from an earlier checkpoint.") from error
