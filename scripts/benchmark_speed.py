"""A whole `Trainer.train()` with `steer`, held-out passes included, as a ratio to the same run without it.

The runs take turns step by step, and a second stock run shows the noise that remains. The strength is held, so that
each column is one case. Memory is the peak of live tensors in a training step, with the weights and AdamW's state.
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
from torch.profiler import ProfilerActivity, profile

import hf_dropaut as hd
from timing import DEVICE, Pause, print_row, ratios, taking_turns

# The strength, and the steps between updates: 16 in runs of 1,600 to 6,400 steps, and 4 in those under 500.
CASES = {"Strength 0": (0.0, 16), "Strength 1": (1.0, 16), "Strength 0.5, short run": (0.5, 4)}
LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 6, "num_attention_heads": 16}


def models(size: int, tokens: int) -> Iterator[tuple[str, Any, list[dict[str, Any]]]]:
    """Each as its library builds it, with one batch of rows. An image has several texts' worth of tokens."""
    texts = torch.randint(1000, (size, tokens))
    yield "BERT-base", tf.BertForSequenceClassification(tf.BertConfig()), [{"input_ids": t, "labels": 0} for t in texts]
    images = [{"pixel_values": torch.randn(3, 224, 224), "labels": 0} for _ in range(max(1, size // 2))]
    yield "ViT-base", tf.ViTForImageClassification(tf.ViTConfig()), images
    llama = get_peft_model(tf.LlamaForCausalLM(tf.LlamaConfig(**LLAMA)), LoraConfig(task_type="CAUSAL_LM"))
    yield "Llama with LoRA", llama, [{"input_ids": text, "labels": text} for text in texts]


class Hold(tf.TrainerCallback):
    def __init__(self, steering: hd.Steering, strength: float) -> None:
        self.steering, self.strength = steering, strength

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steering.strength = self.strength


class GiveWay(tf.TrainerCallback):
    def __init__(self, pause: Pause) -> None:
        self.pause = pause

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.pause()


def long_run_kinds(model: Any) -> list[str] | None:
    """A run as short as these would leave out BERT's token dropout."""
    return ["element", "token"] if model.config.model_type == "bert" else None


def train(trainer: Any, case: tuple[float, int] | None, pause: Pause) -> None:
    trainer.add_callback(GiveWay(pause))
    if case:
        trainer.add_callback(Hold(hd.steer(trainer, kinds=long_run_kinds(trainer.model), every=case[1]), case[0]))
    trainer.train()


def one_round(model: Any, rows: list[Any], steps: int, bf16: bool) -> list[float]:
    """The seconds of two stock runs, and then of each case."""
    gc.collect()  # or a timed run would pay for freeing the last round's models
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": DEVICE.type == "cpu"}
        arguments = tf.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=len(rows), learning_rate=1e-7, bf16=bf16, **quiet
        )
        trainer = partial(tf.Trainer, args=arguments, train_dataset=rows * steps, eval_dataset=rows)
        return taking_turns(
            [partial(train, trainer(copy.deepcopy(model)), case) for case in (None, None, *CASES.values())]
        )


def peak_bytes(model: Any, rows: list[Any], strength: float | None) -> int:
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
    for name, default in (("rounds", 3), ("steps", 16), ("batch_size", 4), ("tokens", 64)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--bf16", action="store_true", help="run the models under autocast")
    args = parser.parse_args()
    torch.manual_seed(0)
    print_row(DEVICE.type.upper(), "Stock", "Stock again", *CASES)
    for label, model, rows in models(args.batch_size, args.tokens):
        one_round(model, rows, 2, args.bf16)  # to warm up
        print_row(label, *ratios([one_round(model, rows, args.steps, args.bf16) for _ in range(args.rounds)]))
        stock, *peaks = (peak_bytes(model, rows, case and case[0]) for case in (None, *CASES.values()))
        print_row(f"{label}, peak memory", f"{stock / 2**30:.2f} GiB", "", *(f"{peak / stock:.3f}" for peak in peaks))


if __name__ == "__main__":
    main()
