"""The file from which `compare` resumes: each finished run's scores, with what tells it from any other run."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..errors import DropAutError
from ..files import atomic_write
from .interval import Estimate

FORMAT_KEY = "hf_dropaut_comparison"
FORMAT_VERSION = 4
_READABLE_VERSIONS = (1, FORMAT_VERSION)


@dataclass(frozen=True)
class ScoredRun:
    """One trained and scored model. It holds no row of the data, and no prediction."""

    seed: int
    is_steered: bool
    seconds: float
    scores: dict[str, Estimate]
    setup: dict[str, str] = field(default_factory=dict)  # the checksums of `fingerprint`
    replay: dict[str, list[float]] | None = None  # the figures of `replay`. A run without them is never reused.


class RunStore:
    """Runs are only ever added, so a change of set-up that is undone finds its runs again."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.read()  # refuses another program's file before a lock is put beside it
        self.add()  # a file that cannot be written must fail before any training

    def read(self) -> list[ScoredRun]:
        if self.path.is_dir():
            raise DropAutError(f"resume={self.path} is a folder. Name a file, such as {self.path / 'comparison.json'}.")
        if not self.path.exists() or not self.path.stat().st_size:
            return []
        try:
            saved = json.loads(self.path.read_bytes())
            version = saved[FORMAT_KEY]
            if version in _READABLE_VERSIONS:
                return [_parse_run(entry) for entry in saved["runs"]]
        except (ValueError, KeyError, TypeError):
            raise DropAutError(
                f"resume={self.path} is not a file of hd.compare, which would replace it. Name another file."
            ) from None
        raise DropAutError(f"{self.path} has format {version}. Upgrade hf_dropaut, or name another file.")

    def add(self, *new: ScoredRun) -> None:
        """Write the file again, with these runs too. Processes with different seeds may share it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_name(f".{self.path.name}.lock")), atomic_write(self.path) as draft:
            runs = [asdict(run) for run in (*self.read(), *new)]
            draft.write_text(json.dumps({FORMAT_KEY: FORMAT_VERSION, "runs": runs}), encoding="utf-8")


def _parse_run(entry: dict[str, Any]) -> ScoredRun:
    scores = {name: Estimate(score["value"], tuple(score["without_group"])) for name, score in entry["scores"].items()}
    return ScoredRun(entry["seed"], entry["is_steered"], entry["seconds"], scores, entry["setup"], entry.get("replay"))
