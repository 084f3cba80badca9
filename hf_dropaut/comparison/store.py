"""The file from which `compare` resumes: each finished run's scores, under the checksums of its set-up."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from filelock import FileLock

from ..errors import DropAutError
from .interval import Score

FORMAT_KEY = "hf_dropaut_comparison"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Run:
    """One trained and scored model. It holds no row of the data, and no prediction."""

    seed: int
    is_steered: bool
    setup: dict[str, str]
    seconds: float
    scores: dict[str, Score]


class RunStore:
    """Runs are only ever added, so a change of set-up that is undone finds its runs again."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self._write()  # a file that cannot be written must fail before any training

    def find(self, seed: int, is_steered: bool, setup: dict[str, str]) -> Run | None:
        return next((run for run in self._rivals(seed, is_steered) if run.setup == setup), None)

    def differences(self, seed: int, is_steered: bool, setup: dict[str, str]) -> list[str]:
        """The parts in which the nearest stored run of this seed differs. Empty if there is no such run."""
        by_run = (
            [name for name in setup if run.setup.get(name) != setup[name]] for run in self._rivals(seed, is_steered)
        )
        return min(by_run, key=len, default=[])

    def add(self, run: Run) -> None:
        self._write(run)

    def _rivals(self, seed: int, is_steered: bool) -> list[Run]:
        return [run for run in self._read() if (run.seed, run.is_steered) == (seed, is_steered)]

    def _read(self) -> list[Run]:
        if self.path.is_dir():
            raise DropAutError(f"resume={self.path} is a folder. Name a file, such as {self.path / 'comparison.json'}.")
        if not self.path.exists() or not self.path.stat().st_size:
            return []
        try:
            saved = json.loads(self.path.read_bytes())
            version = saved[FORMAT_KEY]
            runs = [_run_of(entry) for entry in saved["runs"]] if version == FORMAT_VERSION else None
        except (ValueError, KeyError, TypeError):
            raise DropAutError(
                f"resume={self.path} is not a file of hd.compare, which would replace it. Name another file."
            ) from None
        if runs is None:
            raise DropAutError(f"{self.path} has format {version}. Upgrade hf_dropaut, or name another file.")
        return runs

    def _write(self, *new: Run) -> None:
        """Replace the file in one step. Processes with different seeds may share it."""
        self._read()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            saved = {FORMAT_KEY: FORMAT_VERSION, "runs": [asdict(run) for run in (*self._read(), *new)]}
            with NamedTemporaryFile("w", encoding="utf-8", dir=self.path.parent, prefix=".", delete=False) as draft:
                json.dump(saved, draft)
            Path(draft.name).replace(self.path)


def _run_of(entry: dict[str, Any]) -> Run:
    scores = {name: Score(score["value"], tuple(score["without_group"])) for name, score in entry["scores"].items()}
    return Run(entry["seed"], entry["is_steered"], entry["setup"], entry["seconds"], scores)
