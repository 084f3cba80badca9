"""The default `fit_skipping` on two finished models from the Hub. Each result is added to runs.csv.

A sentiment classifier gets IMDb's reviews. A reranker gets lists of 8 pairs: an Ohsumed title with its own abstract,
and with 7 others.
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import transformers as tf
from datasets import load_dataset

import hf_dropaut as hd

MODELS = {
    "imdb": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "ohsumed": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
LIST = 8


def batches_of(name: str, texts: list[str]) -> list[Any]:
    tokenizer = tf.AutoTokenizer.from_pretrained(MODELS[name])
    lists: list[Any] = [[texts[start : start + LIST]] for start in range(0, len(texts), LIST)]
    if name == "ohsumed":
        articles = [[text.split(".", 1) for text in part] for (part,) in lists]
        lists = [[[part[0][0]] * len(part), [abstract for _, abstract in part]] for part in articles]
    return [tokenizer(*part, truncation=True, max_length=256, padding=True, return_tensors="pt") for part in lists]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=MODELS)
    parser.add_argument("--data", type=Path, required=True, help="a folder with a subfolder for each data set")
    parser.add_argument("--rows", type=int, default=512)
    args = parser.parse_args()
    texts = load_dataset(str(args.data / args.task), split="train").shuffle(seed=0)[: args.rows]["text"]
    model = tf.AutoModelForSequenceClassification.from_pretrained(MODELS[args.task])
    tf.set_seed(0)
    fit = hd.fit_skipping(model, batches_of(args.task, texts))
    print(fit)
    row = {"model": MODELS[args.task], "data": args.task, "rows": args.rows, "judged": fit.rows}
    row |= {"skipped": round(fit.skipped, 3), "agreement": round(fit.agreement, 3), "way": fit.way}
    with Path(__file__).with_name("runs.csv").open("a", newline="") as table:
        writer = csv.DictWriter(table, list(row), lineterminator="\n")
        if not table.tell():
            writer.writeheader()
        writer.writerow(row)


if __name__ == "__main__":
    main()
