"""The `hf-dropaut` command: choose one of `commands/`, and report its errors in one line.

`hf_dropaut_cli` runs this file by its path, so that `--help` need not wait for PyTorch. It therefore imports the
package only inside functions, and by its full name.
"""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

COMMANDS = {
    "train": "Train a model with automatic dropout.",
    "predict": "Predict for texts, images, a whole file or a folder.",
    "scale": "Fit scale vectors to a trained classifier.",
    "fit-skipping": "Teach a finished classifier or reranker to skip tokens, without labels.",
    "export": "Write a stock model, with the scale vectors folded in, and with --onnx its ONNX files.",
    "push": "Upload a model to the Hub. A new repository is private unless --public.",
    "compare": "Compare kinds of dropout over several seeds.",
}


class OneLineParser(argparse.ArgumentParser):
    """Reports a mistake without the usage text."""

    def error(self, message: str) -> NoReturn:
        from hf_dropaut.errors import DropAutError

        raise DropAutError(f"{message}. See `{self.prog} --help`.")


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).split())}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Bad input gives one line and status 2; set HF_DROPAUT_DEBUG=1 to see the traceback."""
    argv = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:<14}{summary}" for name, summary in COMMANDS.items())
    parser = OneLineParser(
        prog="hf-dropaut", epilog=f"commands:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=COMMANDS, help="each has its own --help")
    if argv[:1] in (["-h"], ["--help"]):
        parser.parse_args(argv)
    from hf_dropaut.cli.storage.disk import needing_room
    from hf_dropaut.errors import DropAutError, TrainingStoppedError

    try:
        with warnings.catch_warnings(), needing_room("the output, the cache or a temporary file"):
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            module = parser.parse_args(argv[:1]).command.replace("-", "_")
            importlib.import_module(f"hf_dropaut.cli.commands.{module}").main(argv[1:])
    except (DropAutError, TrainingStoppedError, OSError) as error:
        if os.environ.get("HF_DROPAUT_DEBUG"):
            raise
        _complain("error", error)
        return error.exit_code if isinstance(error, TrainingStoppedError) else 2
    except KeyboardInterrupt:
        return 130
    return 0
