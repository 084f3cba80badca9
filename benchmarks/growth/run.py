"""Peak memory of `train` and `predict` as the rows, the text that is cut off, and the labels grow. Needs Linux."""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MODEL = {
    "vocab_size": 2000,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 16,
}
FLAGS = ("--model_type", "bert", "--config_overrides", json.dumps(MODEL), "--max_length", "32", "--mc_samples", "0")
LABELS_PER_ROW = 5


@dataclass(frozen=True)
class Size:
    rows: int
    words: int  # in each text
    labels: int | None = None  # of a multi-label task, in place of two classes


def cases(rows: int) -> dict[str, tuple[Size, Size]]:
    """What grows, with a small and a large file for it."""
    return {
        "rows": (Size(rows, 150), Size(10 * rows, 150)),
        "text": (Size(200, 20), Size(200, 10_000)),
        "labels": (Size(2000, 20, 10), Size(2000, 20, 10_000)),
    }


def rows_of(size: Size) -> Iterator[tuple[str, str]]:
    rng = random.Random(0)
    vocabulary = ["".join(rng.choices("abcdefghij", k=6)) for _ in range(1500)]
    for row in range(size.rows):
        text = " ".join(rng.choices(vocabulary, k=size.words))
        if size.labels is None:
            yield text, str(row % 2)
        else:
            yield text, "|".join(f"c{(LABELS_PER_ROW * row + i) % size.labels}" for i in range(LABELS_PER_ROW))


def peak_gigabytes(folder: Path, *words: str) -> float:
    environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "TQDM_DISABLE": "1"}
    process = subprocess.Popen([sys.executable, "-m", "hf_dropaut", *words], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return usage.ru_maxrss / 2**20


def measure(folder: Path, size: Size) -> list[str]:
    path = folder / "data.csv"
    output = folder / "run"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label")])
        csv.writer(file).writerows(rows_of(size))
    task = "multi-label" if size.labels else "classification"
    flags = ["--task", task, "--num_train_epochs", "1", "--train_file", str(path), "--output_dir", str(output)]
    peaks = [
        peak_gigabytes(folder, "train", *FLAGS, *flags),
        peak_gigabytes(folder, "predict", str(output), str(path), "--output_file", str(folder / "out.parquet")),
    ]
    seconds = json.loads((output / "results.json").read_text())["run"]["train_seconds"]
    counts = (f"{count:,}" for count in (size.rows, size.words, size.labels or 2))
    return [*counts, f"{path.stat().st_size / 1e6:.1f} MB", f"{seconds:.1f} s", *(f"{peak:.2f} GB" for peak in peaks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="of the smaller file, where the rows grow")
    parser.add_argument("--grow", nargs="+", choices=cases(0), default=list(cases(0)))
    args = parser.parse_args()
    print("| Rows | Words in each | Labels | File | Training | Its peak memory | That of predict |\n|" + " ---: |" * 7)
    for name in args.grow:
        for size in cases(args.rows)[name]:
            with tempfile.TemporaryDirectory() as folder:
                print(f"| {' | '.join(measure(Path(folder), size))} |", flush=True)


if __name__ == "__main__":
    main()
