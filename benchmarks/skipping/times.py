"""The time and peak memory of models that skip tokens, over those of the stock model with SDPA and dynamic padding.

Both take turns, batch by batch. A time does not depend on what the token scorers have learned, so none is trained.
Run it on an otherwise idle machine.
"""

import argparse
import copy
import itertools
import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.skipping.tasks import TASKS, Batch, Data, Task, new_model, train, train_skipping
from benchmarks.timing import Pause, print_row, ratios, taking_turns
from hf_dropaut.patching.patch import add_skipping

BASE_TASKS = {
    "bert-base": replace(TASKS["imdb-bert"], size=512),
    "vit-base": replace(TASKS["cifar10"], model="google/vit-base-patch16-224", size=224),
}


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made inside it held at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor):
                self._sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._sizes.values()))
        return output


def skipping_copy(model: nn.Module, share: float | None) -> nn.Module:
    """With the default's keep rates, or with those that a default which was lowered to `share` has."""
    model = copy.deepcopy(model)
    scorers = add_skipping(model, True)
    scorers.weight.normal_()
    scorers.use(scorers.skip_config.rates(share or scorers.skip_config.share, []))
    return model


def serve(model: nn.Module, batches: list[Batch], pause: Pause) -> None:
    for batch in batches:
        with torch.inference_mode():
            model(**batch)
        pause()


def time_serving(name: str, task: Task, data: Data, args: argparse.Namespace) -> None:
    stock = new_model(task, 0).to(torch.bfloat16 if task.bf16 else torch.float32).eval()
    models = [stock, *(skipping_copy(stock, share) for share in args.shares)]
    for size in args.batch_sizes or [1, 32]:
        batches = list(data.batches(data.test[: args.batches * size], size))
        jobs = [partial(serve, model, batches) for model in models]
        taking_turns(jobs)  # in which kernels are chosen for each shape
        print_row(name, f"serving, batches of {size}", *ratios([taking_turns(jobs) for _ in range(args.rounds)]))


def training_jobs(task: Task, data: Data) -> Iterator[Any]:
    """A stock run, one that keeps its scorers, and one that ends stock."""
    batches = list(itertools.islice(data.training_batches(0), task.steps))
    held_out = list(data.batches(data.validation[: len(batches) * task.batch_size // 20 + task.batch_size]))
    stock = new_model(task, 0)
    yield lambda pause: train(stock, task, iter(batches), lambda loss: pause())
    for keeps in (True, False):
        run = partial(train_skipping, new_model(task, 0), task, iter(batches), held_out, True, keeps_networks=keeps)
        yield lambda pause, run=run: run(pause=pause)


def time_training(name: str, task: Task, data: Data, args: argparse.Namespace) -> None:
    for size in args.batch_sizes or [task.batch_size]:
        data.task = sized = replace(task, steps=args.steps, batch_size=size)
        rounds = [taking_turns(list(training_jobs(sized, data))) for _ in range(args.rounds)]
        print_row(name, f"training, {args.steps} steps of {size}", *ratios(rounds))


def measure_memory(name: str, task: Task, data: Data, args: argparse.Namespace) -> None:
    peaks = []
    for job in training_jobs(replace(task, steps=args.steps), data):
        with PeakMemory() as memory:
            job(lambda: None)
        peaks.append(memory.peak)
    print_row(name, "peak memory", f"{peaks[0] / 2**20:,.0f} MiB", *(f"{peak / peaks[0]:.3f}" for peak in peaks[1:]))


def main() -> None:
    measures = {"serving": time_serving, "training": time_training, "memory": measure_memory}
    tasks = TASKS | BASE_TASKS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    parser.add_argument("--data", type=Path, required=True, help="a folder with a subfolder for each data set")
    parser.add_argument("--bf16", action="store_true", help="for a device that has those instructions")
    parser.add_argument("--shares", nargs="+", type=float, default=[None], help="to serve with, not the default")
    parser.add_argument("--batch_sizes", nargs="+", type=int, help="1 and 32 to serve, and the task's own to train")
    parser.add_argument("--batches", type=int, default=4, help="to serve")
    parser.add_argument("--steps", type=int, default=40, help="to train; for memory, over 25, to include a full step")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    for name in args.tasks:
        task = replace(tasks[name], bf16=args.bf16)
        measures[args.measure](name, task, Data(task, args.data), args)


if __name__ == "__main__":
    main()
