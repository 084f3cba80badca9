"""runs.csv: a comparison's finished runs, with a row for each method, seed and way of predicting."""

import codecs
import csv
import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from hf_dropaut.errors import DropAutError
from hf_dropaut.files import atomic_write

from .. import migrations

RUNS_FILE = "runs.csv"
Runs = dict[tuple[str, int], dict[str, Any]]  # by training method and seed
_SPLITS = ("validation", "test", "last_validation", "last_test")  # at the best epoch, and at the last


def lock_of(folder: Path) -> FileLock:
    return FileLock(folder / ".runs.lock")


def read_runs(folder: Path) -> Runs:
    path = folder / RUNS_FILE
    if not path.exists():
        return migrations.comparison_of_format_1(folder)
    if not path.read_bytes().removeprefix(codecs.BOM_UTF8).startswith(b"method,seed,way,"):
        raise DropAutError(f"{path} was not written by hf-dropaut, which would replace it. Choose another folder.")
    runs: Runs = {}
    for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()):
        run = runs.setdefault((row["method"], int(row["seed"])), {"scores": {}})
        run |= {name: json.loads(row[name]) for name in ("best_epoch", "drop_rate", "settings")}
        run["cpu_seconds"] = float(row.get("cpu_seconds") or 0)
        run["kinds"] = row.get("kinds", "")
        run["files"] = json.loads(row.get("files") or "{}")
        run["scores"][row["way"]] = {
            "seconds": float(row["seconds"]),
            "without_group": json.loads(row.get("without_group") or "{}"),
            **{split: _read_metrics(row, split) for split in _SPLITS},
        }
    return runs


def update_runs(folder: Path, changes: Runs) -> None:
    """Add or replace runs. Several processes may share the table."""
    folder.mkdir(parents=True, exist_ok=True)
    with lock_of(folder):
        runs = sorted((read_runs(folder) | changes).items())
        rows = [_row(method, seed, way, run) for (method, seed), run in runs for way in run["scores"]]
        columns = dict.fromkeys(name for row in rows for name in row)
        with atomic_write(folder / RUNS_FILE) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(columns), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


def _read_metrics(row: dict[str, str], split: str) -> dict[str, float]:
    return {key.removeprefix(f"{split}_"): float(row[key]) for key in row if key.startswith(split) and row[key]}


def _row(method: str, seed: int, way: str, run: dict[str, Any]) -> dict[str, object]:
    scores = run["scores"][way]
    return {
        "method": method,
        "seed": seed,
        "way": way,
        "seconds": round(scores["seconds"], 3),
        "best_epoch": run["best_epoch"],
        "drop_rate": round(run["drop_rate"], 6),
        **{f"{split}_{name}": value for split in _SPLITS for name, value in scores.get(split, {}).items()},
        "cpu_seconds": run.get("cpu_seconds") or "",
        "kinds": run.get("kinds", ""),
        "settings": json.dumps(run["settings"]),
        "files": _json_or_blank(run.get("files")),
        "without_group": _json_or_blank(scores.get("without_group")),
    }


def _json_or_blank(value: object) -> str:
    return json.dumps(value) if value else ""
