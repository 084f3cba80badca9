"""What a whole training step costs with each variant, as a ratio to the stock model's with `nn.Dropout` at 0.1.

A step is the forward and backward passes, AdamW and `steering.step`. The weights are random, and the rivals take turns.

    python -m benchmarks.variants.time_steps                # MiniLM-L6 and ViT-tiny in fp32, in CPU time on one core
    python -m benchmarks.variants.time_steps --device cuda  # BERT-base and ViT-base in bf16, eager and compiled

A compiled model is compared with the compiled stock model. One whose layers alone are compiled is compared with the
eager one.
"""

import argparse
import copy
import io
import itertools
import random
import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from typing import Any

import pandas as pd
import torch
import transformers as tf
from torch import Tensor, nn

import hf_dropaut as hd
from hf_dropaut.layers import all_layers

Batch = dict[str, Tensor]
STOCK, SKIPPING = "stock", "a step that skips tokens"
EAGER, COMPILED, LAYERS = "eager", "compiled", "layers compiled"
RIVALS: dict[str, hd.DropAutConfig | None] = {
    STOCK: None,
    "level": hd.DropAutConfig("level"),
    "DropAut": hd.DropAutConfig("dropaut"),
    "Units": hd.DropAutConfig("units"),
    "Bottleneck": hd.DropAutConfig("bottleneck"),
    "paper mode, DropAut": hd.DropAutConfig.paper("dropaut"),
    "paper mode, Units": hd.DropAutConfig.paper("units"),
    "paper mode, Bottleneck": hd.DropAutConfig.paper("bottleneck"),
    SKIPPING: hd.DropAutConfig(skip_tokens=True),
}
_MINILM = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536}
_VIT_TINY = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}
CONFIGS = {
    "MiniLM": tf.BertConfig(**_MINILM),
    "ViT-tiny": tf.ViTConfig(hidden_dropout_prob=0.1, **_VIT_TINY),
    "BERT-base": tf.BertConfig(),
    "ViT-base": tf.ViTConfig(hidden_dropout_prob=0.1),
}


def random_batches(config: Any, size: int, count: int, device: torch.device) -> list[Batch]:
    """Texts have about the lengths of IMDb's reviews, cut to 512 tokens, or to 256 on a CPU."""
    batches = []
    for _ in range(count):
        if config.model_type == "vit":
            batch = {"pixel_values": torch.randn(size, 3, 224, 224)}
        else:
            lengths = torch.empty(size).log_normal_(5.45, 0.6).clamp(16, 256 if device.type == "cpu" else 512).long()
            mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
            batch = {"input_ids": torch.randint(1000, 30000, mask.shape) * mask, "attention_mask": mask}
        batches.append(
            {name: values.to(device) for name, values in (batch | {"labels": torch.arange(size) % 2}).items()}
        )
    return batches


class Training:
    """One rival's model and optimiser. All rates stay at the stock model's, as when a pretrained model is steered."""

    def __init__(self, stock: nn.Module, name: str, way: str, batch: Batch, steps: int, cleanup: ExitStack) -> None:
        model, settings = copy.deepcopy(stock).train(), RIVALS[name]
        self.device = batch["labels"].device
        self.steering = None
        if settings is not None:
            hd.patch_model(model, settings)
            options: dict[str, Any] = {"every": steps, "epochs": 1, "calibrate": False, "head_start": False}
            self.steering = hd.steer(model, held_out=[batch], total_steps=steps, **options)
            cleanup.callback(self.steering.abandon)
        for layer in all_layers(model).values() if way == LAYERS else ():
            if getattr(layer, "has_network", False):
                layer.compile(dynamic=True, fullgraph=True)
        self.model = torch.compile(model, dynamic="input_ids" in batch or None) if way == COMPILED else model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step(self, batch: Batch) -> None:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type != "cpu"):
            logits = self.model(**{name: values for name, values in batch.items() if name != "labels"}).logits
            loss = nn.functional.cross_entropy(logits, batch["labels"])
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.steering:
            self.steering.step(loss)

    def seconds(self, batches: list[Batch]) -> float:
        """The mean of a step."""
        start = self._now()
        for batch in batches:
            self.step(batch)
        return (self._now() - start) / len(batches)

    def _now(self) -> float:
        if self.device.type == "cpu":
            return time.process_time()
        torch.accelerator.synchronize()
        return time.perf_counter()


def time_rivals(stock: Any, size: int, way: str, names: list[str], rounds: int) -> Iterator[tuple[str, str]]:
    """Yield each rival's cell: the stock time, or the median ratio to it in the same round, with its range."""
    batches = random_batches(stock.config, size, 1 if stock.device.type == "cpu" else 8, stock.device)
    timed_steps = rounds * len(batches)
    untimed_steps = max(timed_steps, 4)  # skipping begins on all tokens, and has eased in by the middle of a run
    torch.compiler.reset()
    with ExitStack() as cleanup, redirect_stdout(io.StringIO()):
        steps = untimed_steps + timed_steps + 1
        rivals = {name: Training(stock, name, way, batches[0], steps, cleanup) for name in names}
        for name, rival in rivals.items():
            for batch in itertools.islice(
                itertools.cycle(batches), untimed_steps if name == SKIPPING else len(batches)
            ):
                rival.step(batch)
        times = [
            {name: rivals[name].seconds(batches) for name in random.sample(names, len(names))} for _ in range(rounds)
        ]
    yield STOCK, f"{1000 * statistics.median(one[STOCK] for one in times):,.0f} ms"
    for name in names[1:]:
        ratios = [one[name] / one[STOCK] for one in times]
        yield name, f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", choices=CONFIGS)
    parser.add_argument("--batch_sizes", nargs="+", type=int)
    parser.add_argument("--ways", nargs="+", choices=(EAGER, COMPILED, LAYERS))
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--csv", help="Also write the table to this file.")
    args = parser.parse_args()
    on_cpu = args.device == "cpu"
    if on_cpu:
        torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", module="hf_dropaut")

    cells = []
    compiler_config: Any = torch.compiler.config
    with compiler_config.patch(recompile_limit=64):  # every rival compiles the same functions
        for model in args.models or (["MiniLM", "ViT-tiny"] if on_cpu else ["BERT-base", "ViT-base"]):
            auto = tf.AutoModelForImageClassification if "ViT" in model else tf.AutoModelForSequenceClassification
            stock = auto.from_config(CONFIGS[model]).to(args.device)
            ways = args.ways or ([EAGER] if on_cpu else [EAGER, COMPILED, LAYERS])
            for way, size in itertools.product(ways, args.batch_sizes or ([4] if on_cpu else [16, 64])):
                names = [name for name in dict.fromkeys([STOCK, *args.rivals]) if way == EAGER or name != SKIPPING]
                for name, cell in time_rivals(stock, size, way, names, args.rounds):
                    cells.append({"way": way, "step": name, "model": f"{model}, batch {size}", "cost": cell})
    table = pd.DataFrame(cells).pivot_table("cost", ["way", "step"], "model", aggfunc="first", sort=False)
    print(table.to_string())
    if args.csv:
        table.to_csv(args.csv)


if __name__ == "__main__":
    main()
