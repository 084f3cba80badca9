"""A whole `Trainer.train()` with `steer`, held-out passes included, as a ratio to the same run without it.

The runs take turns step by step, and a second stock run shows the noise that remains. Memory is the peak of live
tensors in a training step, with the weights and AdamW's state.
"""

import argparse
import copy
import gc
import io
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from functools import partial
from typing import Any

import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.profiler import ProfilerActivity, profile

import hf_dropaut as hd
from benchmarks.timing import DEVICE, Pause, print_row, ratios, taking_turns

Row = dict[str, Any]
# Each case's strength, which is held. At 0 the run is one pass long, so the rule is idle as for a pretrained model.
CASES = {"Strength 0": 0.0, "Strength 1": 1.0}
INTERVAL = 16  # steps between updates above strength 0, as in runs of 1,600 to 6,400 steps


def models(args: argparse.Namespace) -> Iterator[tuple[str, nn.Module, list[Row]]]:
    """Each as its library builds it, with one batch of rows. An image has several texts' worth of tokens."""
    sizes = {
        "num_hidden_layers": args.layers,
        "hidden_size": args.width,
        "intermediate_size": 4 * args.width,
        "num_attention_heads": args.width // 64,
    }
    texts = torch.randint(1000, (args.batch_size, args.tokens))
    bert = tf.BertForSequenceClassification(tf.BertConfig(vocab_size=args.words, **sizes))
    yield "BERT", bert, [{"input_ids": text, "labels": 0} for text in texts]
    images = [{"pixel_values": torch.randn(3, 224, 224), "labels": 0} for _ in range(max(1, args.batch_size // 2))]
    yield "ViT", tf.ViTForImageClassification(tf.ViTConfig(**sizes)), images
    llama = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=args.words, **sizes))
    adapted = get_peft_model(llama, LoraConfig(task_type="CAUSAL_LM"))
    yield "Llama with LoRA", adapted, [{"input_ids": text, "labels": text} for text in texts]


class Hold(tf.TrainerCallback):
    """Keep the strength at one value."""

    def __init__(self, steering: hd.Steering, strength: float) -> None:
        self.steering = steering
        self.strength = strength

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.steering.strength != self.strength:
            self.steering.strength = self.strength


class GiveWay(tf.TrainerCallback):
    """Let the other runs take a step."""

    def __init__(self, pause: Pause) -> None:
        self.pause = pause

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.pause()


def train(trainer: tf.Trainer, strength: float | None, pause: Pause) -> None:
    trainer.add_callback(GiveWay(pause))
    if strength is not None:
        trainer.add_callback(Hold(hd.steer(trainer, every=INTERVAL if strength else None), strength))
    trainer.train()


def one_round(model: nn.Module, rows: list[Row], steps: int, bf16: bool) -> list[float]:
    """The seconds of two stock runs, and then of each case."""
    gc.collect()  # or a timed run would pay for freeing the last round's models
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": DEVICE.type == "cpu"}
        arguments = tf.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=len(rows), learning_rate=1e-7, bf16=bf16, **quiet
        )
        held_out = [row | {"labels": row["labels"] + 1} for row in rows]
        trainer = partial(tf.Trainer, args=arguments, train_dataset=rows * steps, eval_dataset=held_out)
        return taking_turns(
            [partial(train, trainer(copy.deepcopy(model)), case) for case in (None, None, *CASES.values())]
        )


def peak_bytes(model: nn.Module, rows: list[Row], strength: float | None) -> int:
    batch = {name: value.to(DEVICE) for name, value in tf.default_data_collator(rows).items()}
    held = sum((3 if parameter.requires_grad else 1) * parameter.nbytes for parameter in model.parameters())
    model.to(DEVICE).train().zero_grad()
    with (
        redirect_stdout(io.StringIO()),
        nullcontext() if strength is None else hd.steer(model, held_out=[batch], total_steps=1000) as steering,
    ):
        if steering:
            steering.strength = strength or 0.0
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            model(**batch).loss.backward()
            return held + torch.cuda.max_memory_allocated() - before
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            model(**batch).loss.backward()
    results: Any = profiler.profiler
    events = sorted((e.start_ns(), e.nbytes()) for e in results.kineto_results.events() if e.name() == "[memory]")
    return held + max(itertools.accumulate(change for _, change in events))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"rounds": 3, "steps": 128, "batch_size": 4, "tokens": 64, "layers": 4, "width": 256, "words": 4000}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--bf16", action="store_true", help="run the models under autocast")
    args = parser.parse_args()
    torch.manual_seed(0)
    print_row(DEVICE.type.upper(), "Stock", "Stock again", *CASES)
    for label, model, rows in models(args):
        one_round(model, rows, 2, args.bf16)  # to warm up
        print_row(label, *ratios([one_round(model, rows, args.steps, args.bf16) for _ in range(args.rounds)]))
        stock, *peaks = (peak_bytes(model, rows, case) for case in (None, *CASES.values()))
        print_row(f"{label}, peak memory", f"{stock / 2**20:,.0f} MiB", "", *(f"{peak / stock:.3f}" for peak in peaks))


if __name__ == "__main__":
    main()
