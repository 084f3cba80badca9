"""The time and memory of automatic dropout, as ratios over `nn.Dropout`. Run it on an otherwise idle machine.

Each round times stock and ours back to back, in rotating order. A cell is the median of the rounds' ratios, with the
lowest and the highest. Memory is the peak of live tensors in a training step, with weights and AdamW's state.
"""

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from transformers import BertConfig, BertForSequenceClassification, ViTConfig, ViTForImageClassification

import hf_dropaut as hd
from hf_dropaut.layers import build_layer

VARIANTS = ("level", "dropaut", "bottleneck", "units")
STOCK = "stock"
Job = Callable[[], Any]


def seconds(job: Job, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    job()
    wait()
    return time.perf_counter() - start


def time_ratios(jobs: Mapping[str, Job], rounds: int, device: torch.device) -> list[str]:
    names, times = list(jobs), {name: list[float]() for name in jobs}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(seconds(jobs[name], device))
    cells = [f"{1000 * statistics.median(times[STOCK]):,.1f} ms"]
    for name in VARIANTS:
        ratios = [ours / stock for ours, stock in zip(times[name], times[STOCK], strict=True)]
        cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    return cells


def layer_rows(rounds: int, device: torch.device) -> Iterator[list[str]]:
    def passes(layer: nn.Module, x: torch.Tensor) -> None:
        for _ in range(5):
            torch.autograd.grad(layer(x), [x, *layer.parameters()], x.detach())

    for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        x = torch.randn(16, 128, 768, dtype=dtype, device=device, requires_grad=True)
        layers = {STOCK: nn.Dropout(0.1), **{name: build_layer(768, hd.DropAutConfig(name)) for name in VARIANTS}}
        jobs = {name: partial(passes, layer.to(device, dtype), x) for name, layer in layers.items()}
        for job in jobs.values():
            job()
        yield [f"Layer, 5 forward and backward passes, {label}", *time_ratios(jobs, 3 * rounds, device)]


def stock_models(size: int) -> Iterator[tuple[str, nn.Module, dict[str, torch.Tensor]]]:
    """Each has `nn.Dropout(0.1)` at the sites that patching uses."""
    labels = torch.zeros(size, dtype=torch.long)
    bert = BertForSequenceClassification(BertConfig())
    yield "BERT-base", bert, {"input_ids": torch.randint(1000, (size, 128)), "labels": labels}
    vit = ViTForImageClassification(ViTConfig(hidden_dropout_prob=0.1))
    yield "ViT-base", vit, {"pixel_values": torch.randn(size, 3, 224, 224), "labels": labels}


def peak_bytes(step: Job, optimizer: torch.optim.Optimizer, device: torch.device) -> int:
    held = sum(3 * parameter.nbytes for group in optimizer.param_groups for parameter in group["params"])
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return held + torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    results: Any = profiler.profiler
    events = sorted((e.start_ns(), e.nbytes()) for e in results.kineto_results.events() if e.name() == "[memory]")
    return held + max(itertools.accumulate(change for _, change in events))


def model_rows(rounds: int, size: int, bf16: bool, device: torch.device) -> Iterator[list[str]]:
    def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Any) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def infer(model: nn.Module, batch: Any) -> None:
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            model(**batch)

    for label, stock, batch in stock_models(size):
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        models = {STOCK: stock, **{name: hd.patch_model(copy.deepcopy(stock), variant=name) for name in VARIANTS}}
        optimizers = {
            name: torch.optim.AdamW(m.to(device).parameters(), 1e-5, fused=True) for name, m in models.items()
        }
        steps = {name: partial(step, model.train(), optimizers[name], batch) for name, model in models.items()}
        for job in steps.values():
            job()
        yield [f"Training step, {label}", *time_ratios(steps, rounds, device)]
        peaks = {name: peak_bytes(steps[name], optimizers[name], device) for name in models}
        memory = (f"{peaks[name] / peaks[STOCK]:.2f}" for name in VARIANTS)
        yield [f"Peak training memory, {label}", f"{peaks[STOCK] / 2**30:.2f} GiB", *memory]
        passes = {name: partial(infer, model.eval(), batch) for name, model in models.items()}
        yield [f"Inference, {label}", *time_ratios(passes, rounds, device)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--bf16", action="store_true", help="run the models under autocast")
    parser.add_argument("--layers_only", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    for device in map(torch.device, ["cpu", *["cuda"] * torch.cuda.is_available()]):
        print(f"\n| {device.type.upper()} | Stock | {' | '.join(VARIANTS)} |\n| --- |{' ---: |' * (1 + len(VARIANTS))}")
        models = () if args.layers_only else model_rows(args.rounds, args.batch_size, args.bf16, device)
        for row in itertools.chain(layer_rows(args.rounds, device), models):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
