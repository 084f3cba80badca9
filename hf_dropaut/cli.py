"""The `hf-dropaut` command: parse arguments, call the library, print."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .errors import DropAutError, TrainingStoppedError

# Each command imports what it needs when it runs, since datasets, evaluate and matplotlib are slow to load.


def _train(argv: Sequence[str]) -> None:
    """Train a classifier with automatic dropout."""
    from .training.arguments import parse_settings

    settings = parse_settings(argv)
    from .training.run import train

    if results := train(settings):
        _print_results(results)
        print(f"Saved to {settings.output_dir}" + (f" and pushed to {results['url']}" if "url" in results else ""))


def _predict(argv: Sequence[str]) -> None:
    """Classify texts or image files, and print a line of JSON for each."""
    parser = _parser(_predict)
    parser.add_argument("inputs", nargs="*", help="texts or image files; by default, the lines of standard input")
    parser.add_argument("--text_pair", nargs="+", help="the second text of each pair")
    parser.add_argument("--samples", type=int, help="average this many Monte Carlo samples, and add uncertainties")
    parser.add_argument("--mean", default="arithmetic", choices=["arithmetic", "geometric"])
    args = parser.parse_intermixed_args(argv)
    inputs = args.inputs or ([] if sys.stdin.isatty() else [line.strip() for line in sys.stdin if line.strip()])
    from .training.predict import predict

    for row in predict(args.model, inputs, pairs=args.text_pair, samples=args.samples, mean=args.mean):
        print(json.dumps(row))


def _scale(argv: Sequence[str]) -> None:
    """Fit scale vectors to a trained classifier."""
    from .training.arguments import Parser
    from .training.rescale import ScaleSettings, rescale

    parser = Parser(ScaleSettings, "hf-dropaut scale")
    parser.add_argument("model", help="a folder or a Hub id")
    flags = parser.given(argv)
    _print_results(rescale(flags.pop("model"), flags))


def _export(argv: Sequence[str]) -> None:
    """Write a stock model, with the scale vectors folded in."""
    parser = _parser(_export)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--overwrite_output_dir", action="store_true")
    args = parser.parse_args(argv)
    from .training.sharing import export

    export(Path(args.model), args.output_dir, overwrite=args.overwrite_output_dir)
    print(f"Saved to {args.output_dir}")


def _push(argv: Sequence[str]) -> None:
    """Upload a model to the Hub, by default as its plain export."""
    parser = _parser(_push)
    parser.add_argument("repo", help="such as your-name/your-model")
    parser.add_argument("--private", action="store_true", help="create the repository as private")
    parser.add_argument("--patched", action="store_true", help="push the trainable model, which needs hf_dropaut")
    args = parser.parse_args(argv)
    from .training.sharing import push

    print(f"Pushed to {push(Path(args.model), args.repo, private=args.private, patched=args.patched)}")


def _compare(argv: Sequence[str]) -> None:
    """Compare kinds of dropout over several seeds."""
    from .comparison.command import compare

    for line in compare(argv):
        print(line, flush=True)


COMMANDS = {command.__name__.lstrip("_"): command for command in (_train, _predict, _scale, _export, _push, _compare)}


class _OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise DropAutError(f"{message}. See `{self.prog} --help`.")


def _parser(command: Callable[..., None]) -> argparse.ArgumentParser:
    parser = _OneLineParser(prog=f"hf-dropaut {command.__name__.lstrip('_')}", description=command.__doc__)
    parser.add_argument("model", help="a saved model, such as the --output_dir of a run")
    return parser


def _print_results(results: Mapping[str, Any]) -> None:
    print(f"Accuracy: {results['validation_accuracy']:.2%} on validation, {results['test_accuracy']:.2%} on test")
    if results["scale_vectors"]:
        print(f"Without scale vectors: {results['test_uniform']['accuracy']:.2%} on test")
    print("Drop rates:", ", ".join(f"{site} {rate:.3f}" for site, rate in results["drop_rates"].items()))


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).split())}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Bad input gives one line and status 2; set HF_DROPAUT_DEBUG=1 to see the traceback."""
    argv = sys.argv[1:] if argv is None else argv
    listing = "\n".join(f"  {name:<9}{command.__doc__}" for name, command in COMMANDS.items())
    parser = _OneLineParser(
        prog="hf-dropaut", epilog=f"commands:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=COMMANDS, help="each has its own --help")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            COMMANDS[parser.parse_args(argv[:1]).command](argv[1:])
    except (DropAutError, TrainingStoppedError, OSError) as error:
        if os.environ.get("HF_DROPAUT_DEBUG"):
            raise
        _complain("error", error)
        return error.exit_code if isinstance(error, TrainingStoppedError) else 2
    except KeyboardInterrupt:
        return 130
    return 0
