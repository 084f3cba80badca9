"""`imdb-bert-small` against its ablations and ordinary dropout, on IMDb's whole test set.

Each run is `hf-dropaut train --recipe imdb-bert-small --keep_scale_vectors` with the flags in `RUNS`, and one shortcut
that saves most of the time: the one block is computed for [CLS] alone, which is all that the classifier reads. The
logits are the stock model's, which is checked. The masks are other draws, so the command differs as another seed would.
All seeds share one split and one vocabulary. Runs that runs.csv already holds are not repeated.

    python -m benchmarks.imdb_from_scratch.run --data stanfordnlp/imdb

tuning.csv has the single runs that the recipe was chosen from, on validation rows alone. Each is the recipe's model
with the stock `layer_norm_eps`, and the command's defaults but for the listed flags and a batch of 64. "random" rows
are the usual 10%, which share films with the training rows. "other films" are the training file's rows for which
`index // 500 % 5 == 2`, since a film's reviews lie together.
"""

import argparse
import itertools
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import BertModel
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from hf_dropaut.batches import held_out_pass, to_device
from hf_dropaut.cli.data.batching import spread_batch
from hf_dropaut.cli.training.arguments import settings_from
from hf_dropaut.cli.training.finish import fit_once
from hf_dropaut.cli.training.fit import fit, start_accelerator
from hf_dropaut.cli.training.loop import TrainingLoop
from hf_dropaut.cli.training.scores import final_scores
from hf_dropaut.cli.training.settings import TrainSettings
from hf_dropaut.cli.training.setup import Setup, set_up

FLAGS = {"recipe": "imdb-bert-small", "keep_scale_vectors": True, "no_calibration": True, "mc_samples": 0}
ORDINARY = {"variant": "fixed", "kinds": None}
TOKENS = {"drop_rate": 0.1, "kinds": ["element=0.1", "token=0.5"], "strength": 1.0}
RUNS: dict[str, dict[str, Any]] = {
    "recipe": {},
    "level": {"variant": "level"},
    "token dropout": TOKENS,
    "token dropout without a network": TOKENS | {"variant": "level"},
    "dropout 0.1": ORDINARY | {"drop_rate": 0.1},
    "dropout 0.3": ORDINARY | {"drop_rate": 0.3},  # the best rate on validation; see tuning.csv
}


class FirstTokenBert(BertModel):
    """A BERT of one block with one head, whose output is the first token's alone."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None, **_: Any) -> Any:
        (block,) = self.encoder.layer
        attention = block.attention.self
        x = self.embeddings(input_ids=input_ids, token_type_ids=token_type_ids)
        query = attention.query(x[:, :1]) @ attention.key.weight  # the key's bias adds the same to every score
        scores = (query @ x.mT * attention.scaling).masked_fill(attention_mask[:, None] == 0, -torch.inf)
        first = block.feed_forward_chunk(block.attention.output(attention.value(scores.softmax(-1) @ x), x[:, :1]))
        return BaseModelOutputWithPoolingAndCrossAttentions(first, self.pooler(first))


class FirstTokenLoop(TrainingLoop):
    def __init__(self, accelerator: Accelerator, model: Any, *args: Any) -> None:
        super().__init__(accelerator, model, *args)
        model.bert.__class__ = FirstTokenBert


def check_shortcut(model: Any, setup: Setup) -> None:
    batch = to_device(model, spread_batch(setup.data.validation, 16))
    with held_out_pass(model):
        torch.testing.assert_close(
            model.bert(**batch)[0], BertModel.forward(model.bert, **batch)[0][:, :1], atol=1e-4, rtol=1e-4
        )


def run_one(accelerator: Accelerator, setup: Setup, settings: TrainSettings) -> dict[str, Any]:
    started = time.process_time()
    loop, progress = fit(accelerator, setup, settings, loop_class=FirstTokenLoop)
    check_shortcut(loop.model, setup)
    vector = fit_once(loop.model, setup.data, settings)
    loop.steering.finish()
    scores = final_scores(loop.model, setup.data, setup.splits.test_in_train(), settings)
    return {
        "validation": progress.best_metrics()["accuracy"],
        "test": scores["test_uniform"]["accuracy"],
        "validation_with_vector": vector["validation_after"]["accuracy"],
        "test_with_vector": scores["test_accuracy"],
        "test_log_loss": scores["test_uniform"]["log_loss"],
        "best_epoch": progress.best and progress.best["epoch"],
        "cpu_seconds": round(time.process_time() - started),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="stanfordnlp/imdb")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--runs", type=Path, default=Path(__file__).with_name("runs.csv"))
    args = parser.parse_args()
    rows = pd.read_csv(args.runs).to_dict("records") if args.runs.exists() else []

    accelerator = start_accelerator(Path(tempfile.gettempdir()), None)
    settings = settings_from(FLAGS | {"dataset_name": args.data})
    setup = set_up(settings)
    for name, seed in itertools.product(RUNS, args.seeds):
        if (name, seed) not in [(row["run"], row["seed"]) for row in rows]:
            scores = run_one(accelerator, setup, replace(settings, seed=seed, **RUNS[name]))
            rows.append({"run": name, "seed": seed, **scores})
            pd.DataFrame(rows).round(5).to_csv(args.runs, index=False)

    accuracies = 100 * pd.read_csv(args.runs, index_col="run")[["validation", "test", "test_with_vector"]]
    print(accuracies.groupby("run", sort=False).agg(["mean", "std"]).round(2))


if __name__ == "__main__":
    main()
