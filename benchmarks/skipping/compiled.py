"""Serving times of BERT-base and ViT-base, stock and skipping, in eager code and in CUDA graphs. It is meant for a GPU.

The weights are random, and the texts' lengths are drawn like IMDb's, so nothing is downloaded.
"""

import argparse
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers as tf
from torch import nn

from benchmarks.skipping.tasks import Batch
from benchmarks.skipping.times import skipping_copy
from benchmarks.timing import DEVICE, print_row, seconds

BATCH_SIZES = {"BERT-base": (1, 32, 128), "ViT-base": (1, 32, 256)}
DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
WIDTH_STEP = 128  # each width has a CUDA graph of its own


def new_model(name: str, blocks: int) -> nn.Module:
    if name == "BERT-base":
        return tf.BertForSequenceClassification(tf.BertConfig(num_hidden_layers=blocks))
    return tf.ViTForImageClassification(tf.ViTConfig(num_hidden_layers=blocks))


def new_batch(name: str, rows: int) -> Batch:
    if name == "ViT-base":
        return {"pixel_values": torch.randn(rows, 3, 224, 224, device=DEVICE, dtype=DTYPE)}
    lengths = torch.empty(rows, 1).log_normal_(5.5, 0.6).clamp(16, 512).int()
    mask = (torch.arange(-(-int(lengths.max()) // WIDTH_STEP) * WIDTH_STEP) < lengths).long().to(DEVICE)
    return {"input_ids": torch.randint_like(mask, 1000, 30000) * mask, "attention_mask": mask}


@torch.inference_mode()
def serve(model: Any, batches: list[Batch]) -> None:
    for batch in batches:
        torch.compiler.cudagraph_mark_step_begin()
        model(**batch)


def milliseconds(model: nn.Module, batches: list[Batch], *, compiles: bool) -> float:
    """For each batch: the median of three rounds, after three in which kernels are chosen and graphs recorded."""
    torch.compiler.reset()
    served = torch.compile(model, mode="reduce-overhead", fullgraph=True, dynamic=False) if compiles else model
    rounds = [seconds(partial(serve, served, batches)) for _ in range(6)]
    return 1000 * median(rounds[3:]) / len(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=12)
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--batch_sizes", nargs="+", type=int, help="in place of each model's three")
    args = parser.parse_args()
    torch.manual_seed(0)
    print_row("Model", "Batch", "Stock, ms", "Skipping", "Stock, compiled", "Skipping, compiled")
    for name, sizes in BATCH_SIZES.items():
        stock = new_model(name, args.blocks).to(DEVICE, DTYPE).eval()
        models = (stock, skipping_copy(stock, None))
        for size in args.batch_sizes or sizes:
            batches = [new_batch(name, size) for _ in range(args.batches)]
            times = [milliseconds(model, batches, compiles=compiles) for compiles in (False, True) for model in models]
            print_row(name, str(size), *(f"{time:.2f}" for time in times))


if __name__ == "__main__":
    main()
