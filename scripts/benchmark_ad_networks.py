"""Can token dropout learn where to drop from held-out data? Three ways, beside dropping all tokens alike.

Each adds an offset to the logit of a token's rate. A token's use is how far the loss falls as its mask rises.

    difference  A network raises the rate of what is of more use on training batches than on held-out ones.
    held-out    A network raises the rate of what is of no use on held-out batches.
    rare        No network: the rarer a word in the training data, the higher its rate.

Only validation data are scored. The flags are those of `hf-dropaut train`.
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hf_dropaut.cli.comparison.report import points
from hf_dropaut.cli.comparison.summary import Difference
from hf_dropaut.cli.training.arguments import parse_settings
from hf_dropaut.cli.training.fit import fit, start_accelerator
from hf_dropaut.cli.training.loop import TrainingLoop
from hf_dropaut.cli.training.setup import set_up
from hf_dropaut.layers import LevelDropout, all_layers

WAYS = ("level", "difference", "held-out", "rare")


class PlacedDropout:
    """Takes over a token layer's work. The offsets have mean 0 over a batch, so steering still sets how much drops."""

    def __init__(self, layer: LevelDropout, width: int, rarity: Tensor | None) -> None:
        self.layer, self.rarity, self.weight = layer, rarity, 0.0
        self.network = nn.Sequential(nn.Linear(width + 1, 32), nn.ReLU(), nn.Linear(32, 1, bias=False))
        nn.init.zeros_(self.network[2].weight)  # type: ignore[arg-type]
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr=1e-2)

    def __call__(self, embedding: nn.Module, args: tuple[Tensor, ...], x: Tensor) -> Tensor:
        if not embedding.training:
            return x
        size = x.detach().norm(dim=-1, keepdim=True) + 1e-6  # (batch, tokens, 1)
        features = torch.cat([x.detach() / size * x.shape[-1] ** 0.5, size / size.mean()], -1)
        offset = 2 * self.network(features).tanh() if self.rarity is None else self.rarity[args[0]][..., None]
        offset = offset - offset.mean()
        mask = (torch.rand_like(offset) >= (self.layer.level + offset).sigmoid()).float()
        mask[:, 0] = 1
        if self.weight:
            # Backward leaves `weight` times the gradient of sum(use * offset) in the network, and nothing in the model.
            mask = mask - self.weight * (offset - offset.detach())
        return x * mask


def loop_for(way: str) -> type[TrainingLoop]:
    class Loop(TrainingLoop):
        def __init__(self, accelerator: Any, model: Any, data: Any, *args: Any) -> None:
            super().__init__(accelerator, model, data, *args)
            words, layer = model.get_input_embeddings(), all_layers(model)["embeddings.token"]
            ids = data.train.batch(range(len(data.train.labels)))["input_ids"].flatten()
            logs = ids.bincount(minlength=words.num_embeddings).clamp_min(1).log()
            rarity = (logs[ids].mean() - logs) / logs[ids].std() if way == "rare" else None
            self.placed = PlacedDropout(layer, words.embedding_dim, rarity)
            self.placed.weight = -1 / self.steering.every if way == "difference" else 0.0
            layer.register_forward_hook(lambda _, args, output: args[0])  # its own mask is set aside
            words.register_forward_hook(self.placed)

        def _steer(self) -> dict[str, float]:
            if way != "rare":
                before, self.placed.weight = self.placed.weight, 1.0
                rows = self._held_out[len(self.steering.history) % len(self._held_out)].tolist()
                with torch.enable_grad():
                    loss = self._loss(self.model, self.data.validation.batch(rows))
                    loss.backward(inputs=list(self.placed.network.parameters()))
                self.placed.optimizer.step()
                self.placed.optimizer.zero_grad()
                self.placed.weight = before
            return super()._steer()

    return TrainingLoop if way == "level" else Loop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args, flags = parser.parse_known_args()
    base, accelerator = parse_settings(flags), start_accelerator(Path(), None)
    scores: dict[str, list[dict[str, float]]] = {way: [] for way in WAYS}
    for seed in args.seeds:
        setup = set_up(settings := replace(base, seed=seed))
        for way in WAYS:
            scores[way].append(fit(accelerator, setup, settings, loop_class=loop_for(way))[1].best_metrics())
    print("| Way | Accuracy (%) | Against level | Log-loss |\n| --- | ---: | ---: | ---: |")
    for way, runs in scores.items():
        gains = [run["accuracy"] - level["accuracy"] for run, level in zip(runs, scores["level"], strict=True)]
        accuracy, loss = (statistics.fmean(run[name] for run in runs) for name in ("accuracy", "log_loss"))
        print(f"| {way} | {100 * accuracy:.2f} | {points(Difference.of(gains))} | {loss:.3f} |")


if __name__ == "__main__":
    main()
