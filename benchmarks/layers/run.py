"""Five forward and backward passes of each layer on a (16, 128, 768) input, as a ratio to `nn.Dropout`.

A floor is the time of an AD network's matrix products alone. Its input is detached, so it needs no gradient.
"""

import random
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import hf_dropaut as hd
from benchmarks.timing import DEVICE, print_row, ratios, seconds
from hf_dropaut.layers import build_layer

VARIANTS = ("level", "dropaut", "bottleneck", "units")
ROUNDS = 21


def passes(layer: nn.Module, x: Tensor) -> None:
    for _ in range(5):
        torch.autograd.grad(layer(x), [x, *layer.parameters()], x.detach())


def products(network: nn.Module, x: Tensor) -> None:
    for _ in range(5):
        torch.autograd.grad(network(x.detach()), list(network.parameters()), x.detach())


def main() -> None:
    warnings.filterwarnings("ignore", "Dropout levels are not being steered")
    print_row(DEVICE.type.upper(), "nn.Dropout", *VARIANTS, "bottleneck's floor", "units' floor")
    for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        x = torch.randn(16, 128, 768, dtype=dtype, device=DEVICE, requires_grad=True)
        layers = [nn.Dropout(0.1), *(build_layer(768, hd.DropAutConfig(name)) for name in VARIANTS)]
        networks = [nn.Sequential(nn.Linear(768, 48, False), nn.Linear(48, 768, False)), nn.Linear(768, 768, False)]
        jobs: list[Callable[[], Any]] = [partial(passes, layer.to(DEVICE, dtype), x) for layer in layers]
        jobs += [partial(products, network.to(DEVICE, dtype), x) for network in networks]
        for job in jobs:
            job()
        rounds = ({job: seconds(job) for job in random.sample(jobs, len(jobs))} for _ in range(ROUNDS))
        print_row(label, *ratios([[times[job] for job in jobs] for times in rounds]))


if __name__ == "__main__":
    main()
