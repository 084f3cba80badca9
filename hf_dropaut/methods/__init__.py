"""What `steer` can do to a run. Trainer, a user's loop and the command line all drive this one list."""

from ..skipping.method import SkipTokens
from .average import AveragedAdapter
from .base import Method, Options, Outlook, Result
from .dropout import Dropout
from .head_start import StartHead
from .run import HeldOut, Run, UnavailableError
from .temperature import Temperature

# Each hook is called in this order.
METHODS: list[type[Method]] = [Dropout, StartHead, SkipTokens, AveragedAdapter, Temperature]

# A method that applies to a run keeps these later ones out of it.
EXCLUDES: dict[type[Method], tuple[type[Method], ...]] = {
    AveragedAdapter: (Temperature,),  # a language model's probabilities decide what it writes
}


def methods_for(run: Run, options: Options) -> list[Method]:
    """A new instance of each method that applies to the run."""
    chosen: list[Method] = []
    excluded: set[type[Method]] = set()
    for kind in METHODS:
        method = kind(options)
        if kind not in excluded and method.applies(run):
            chosen.append(method)
            excluded.update(EXCLUDES.get(kind, ()))
    return chosen


__all__ = ["METHODS", "HeldOut", "Method", "Options", "Outlook", "Result", "Run", "UnavailableError", "methods_for"]
