"""Time and peak memory of `train` and `predict` on a CSV file, and on one with ten times the rows. Needs Linux."""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = {
    "vocab_size": 2000,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 16,
}
WORDS = 150  # in each text


def measure(folder: Path, rows: int) -> str:
    rng, path, output = random.Random(0), folder / f"{rows}.csv", folder / f"run-{rows}"
    vocabulary = ["".join(rng.choices("abcdefghij", k=6)) for _ in range(1500)]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        writer.writerows((" ".join(rng.choices(vocabulary, k=WORDS)), row % 2) for row in range(rows))
    flags = ["--model_type", "bert", "--config_overrides", json.dumps(MODEL), "--max_length", "32", "--mc_samples", "0"]
    flags += ["--num_train_epochs", "1", "--train_file", str(path), "--output_dir", str(output)]
    environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "TQDM_DISABLE": "1"}

    def peak(*words: str) -> str:
        process = subprocess.Popen(
            [sys.executable, "-m", "hf_dropaut", *words], env=environment, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("The run failed.")
        return f"{usage.ru_maxrss / 2**20:.2f} GB"

    peaks = peak("train", *flags), peak("predict", str(output), str(path), "--output_file", str(output / "out.parquet"))
    seconds = json.loads((output / "results.json").read_text())["run"]["train_seconds"]
    return f"| {rows:,} | {path.stat().st_size / 1e6:.0f} MB | {seconds:.1f} s | {' | '.join(peaks)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    rows = parser.parse_args().rows
    print("| Rows | File | Training | Its peak memory | That of predict |\n|" + " ---: |" * 5)
    with tempfile.TemporaryDirectory() as folder:
        for count in (rows, 10 * rows):
            print(measure(Path(folder), count), flush=True)


if __name__ == "__main__":
    main()
