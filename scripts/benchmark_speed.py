"""A whole `Trainer.train()` with `steer`, held-out passes included, as a ratio to the same run without it.

The strength is held, so that each column is one case. Memory is the peak of live tensors in a training step, with
the weights and AdamW's state.
"""

import argparse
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
from timing import DEVICE, print_row, ratios, seconds

# The strength, and the steps between updates: 16 in runs of 1,600 steps or more, and 4 in those under 500.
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


def run(model: Any, rows: list[Any], steps: int, bf16: bool, case: tuple[float, int] | None) -> float:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": DEVICE.type == "cpu"}
        arguments = tf.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=len(rows), learning_rate=1e-7, bf16=bf16, **quiet
        )
        trainer = tf.Trainer(model, arguments, train_dataset=rows * steps, eval_dataset=rows)
        if case:
            trainer.add_callback(Hold(hd.steer(trainer, every=case[1]), case[0]))
        taken = seconds(trainer.train)
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    return taken


def peak_bytes(model: Any, rows: list[Any], strength: float | None) -> int:
    batch = {name: value.to(DEVICE) for name, value in tf.default_data_collator(rows).items()}
    held = sum((3 if parameter.requires_grad else 1) * parameter.nbytes for parameter in model.parameters())
    model.train().zero_grad()
    with (
        redirect_stdout(io.StringIO()),
        nullcontext() if strength is None else hd.steer(model, held_out=[batch], total_steps=1) as steering,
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
    print_row(DEVICE.type.upper(), "Stock", *CASES)
    for label, model, rows in models(args.batch_size, args.tokens):
        run(model, rows, 2, args.bf16, (1.0, 1))  # to warm up
        jobs = {
            name: partial(run, model, rows, args.steps, args.bf16, case) for name, case in {"": None, **CASES}.items()
        }
        print_row(label, *ratios(jobs, args.rounds))
        stock, *peaks = (peak_bytes(model, rows, case and case[0]) for case in (None, *CASES.values()))
        print_row(f"{label}, peak memory", f"{stock / 2**30:.2f} GiB", *(f"{peak / stock:.3f}" for peak in peaks))


if __name__ == "__main__":
    main()
