"""What `train` and `scale` print last: the scores, anything to know about them, and what to type next."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..tasks import Task
from .rates import by_kind, range_of


def summary(task: Task, results: Mapping[str, Any], folder: Path) -> Iterator[str]:
    yield from _steps_taken(results)
    yield from _scores(task, results)
    yield f"Saved to {folder}. Next:"
    yield from (f"  {command}" for command in _next_commands(results, folder))


def _steps_taken(results: Mapping[str, Any]) -> Iterator[str]:
    yield from results["methods"].values()
    rates = (f"{kind} dropout {range_of(rates)}" for kind, rates in by_kind(results["drop_rates"]).items())
    yield f"Drop rates at the end of training: {', '.join(rates)}."
    vectors = results["scale_vectors"]
    if vectors:
        yield vectors["summary"]
    if vectors and vectors["epoch"]:
        uniform = results["test_uniform"]
        yield (
            f"On the test set they took accuracy from {uniform['accuracy']:.2%} to {results['test_accuracy']:.2%}, "
            f"and log-loss from {uniform['log_loss']:.4f} to {results['test_log_loss']:.4f}."
        )


def _scores(task: Task, results: Mapping[str, Any]) -> Iterator[str]:
    name = task.headline
    metric = task.metrics[name]
    validation = format(results[f"validation_{name}"], metric.style)
    test = format(results[f"test_{name}"], metric.style)
    yield f"{metric.title}: {validation} on validation, {test} on test"
    if on_all_tokens := results.get("test_all_tokens"):
        score = format(on_all_tokens[name], metric.style)
        yield f"{metric.title} on test with no token skipped, as the stock weights run: {score}"
    unseen = results.get("test_unseen")
    if unseen and unseen["examples"]:
        score = format(unseen[name], metric.style)
        yield f"{metric.title} on the {unseen['examples']:,} test rows that are not also training rows: {score}"
    elif unseen:
        yield "Every test row is also a training row, so the test score says nothing about new data."


def _next_commands(results: Mapping[str, Any], folder: Path) -> Iterator[str]:
    run = results["run"]
    if run.get("images"):
        example = ["picture.png"]
    elif run["pairs"]:
        example = ["The first text.", "--text_pair", "The second."]
    else:
        example = ["Some text."]
    yield shlex.join(["hf-dropaut", "predict", str(folder), *example])
    if "url" not in results:
        yield shlex.join(["hf-dropaut", "push", str(folder), "your-name/your-model"])
