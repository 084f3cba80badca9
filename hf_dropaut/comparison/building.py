"""Getting a fresh trainer from the user's function, and keeping its run away from the user's files and accounts."""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch
import transformers
from torch.utils.weak import WeakIdKeyDictionary
from transformers.utils import hf_api

from ..errors import DropAutError
from ..trainers.attributes import replaced
from .shared import attributes_copied, helpers_of

MakeTrainer = Callable[[int], "transformers.Trainer"]
_LARGE = 1_000_000  # parameters


class TrainerSource:
    """Calls `make_trainer`, and refuses a trainer that would make the comparison unfair."""

    def __init__(self, make_trainer: MakeTrainer) -> None:
        if isinstance(make_trainer, transformers.Trainer | torch.nn.Module) or not callable(make_trainer):
            raise DropAutError(
                f"compare takes a function, not a {type(make_trainer).__name__}: make_trainer(seed) builds a new model "
                "and a Trainer for it."
            )
        self._make_trainer = make_trainer
        self._handed_out = WeakIdKeyDictionary()  # the trainable parameters, for as long as the user holds them
        self._starts: dict[int, float] = {}
        self._last_size = 0
        self._first_helpers: WeakIdKeyDictionary | None = None

    @contextmanager
    def trainer(self, seed: int) -> Iterator["transformers.Trainer"]:
        """A new trainer. It writes only to a temporary folder, and reports to no tracker and no Hub."""
        if self._last_size > _LARGE:
            gc.collect()  # a trainer holds cycles, and the last run's model must leave the device first
        transformers.set_seed(seed)  # a new head draws its weights before Trainer sets the seed
        # With push_to_hub=True, a trainer creates its repository as it is built.
        with replaced(hf_api(), "create_repo", lambda repo_id, **_: SimpleNamespace(repo_id=None)):
            trainer = self._make_trainer(seed)
        self._check(trainer, seed)
        self._last_size = sum(parameter.numel() for parameter in trainer.model.parameters())
        with TemporaryDirectory(prefix="hf_dropaut_compare_") as folder, ExitStack() as undo:
            args = copy.copy(trainer.args)
            args.output_dir = folder
            args.push_to_hub = False
            args.report_to = []
            args.seed = seed  # or every seed would have the same order and the same masks
            if not args.load_best_model_at_end:
                args.save_strategy = type(args.save_strategy)("no")
            handler = trainer.callback_handler
            callbacks = [callback for callback in handler.callbacks if not _is_tracker(callback)]
            undo.enter_context(replaced(trainer, "args", args))
            undo.enter_context(replaced(handler, "callbacks", callbacks))
            self._protect_shared_helpers(trainer, undo)
            yield trainer

    def _protect_shared_helpers(self, trainer: "transformers.Trainer", undo: ExitStack) -> None:
        """A helper is shared if the first trainer had it too. Any of the first trainer's own may be."""
        helpers = helpers_of(trainer)
        if self._first_helpers is None:
            self._first_helpers = WeakIdKeyDictionary()
            for helper in helpers:
                self._first_helpers[helper] = None
                with suppress(DropAutError):  # the next trainer shows whether that matters
                    undo.enter_context(attributes_copied(helper, trainer))
        else:
            for helper in helpers:
                if helper in self._first_helpers:
                    undo.enter_context(attributes_copied(helper, trainer))

    def _check(self, trainer: "transformers.Trainer", seed: int) -> None:
        if not isinstance(trainer, transformers.Trainer):
            raise DropAutError(f"make_trainer returned a {type(trainer).__name__}. Return a Transformers Trainer.")
        if trainer.args.world_size > 1:
            raise DropAutError("compare runs in one process. Start it with `python`, not with a distributed launcher.")
        if any(type(callback).__module__.startswith("hf_dropaut.") for callback in trainer.callback_handler.callbacks):
            raise DropAutError(
                "make_trainer returned a trainer that is already steered. Leave hd.steer out of it, and pass its "
                "options to compare."
            )
        if trainer.state.global_step:
            raise DropAutError("make_trainer returned a trainer that has trained. Return a new one, before train().")
        trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        if any(parameter in self._handed_out for parameter in trainable):
            raise DropAutError(
                "make_trainer returned the same model twice, so a run would start from another's weights. "
                "Load or build the model inside make_trainer."
            )
        self._handed_out.update((parameter, None) for parameter in trainable)
        start = sum(float(parameter.detach().nansum(dtype=torch.float32)) for parameter in trainable)
        if self._starts.setdefault(seed, start) != start:
            raise DropAutError(
                f"make_trainer({seed}) gave other starting weights than before, so the runs would not be paired. "
                "Load or build the whole model inside make_trainer, and draw from no seed but that one."
            )


def _is_tracker(callback: object) -> bool:
    return any(parent.__module__.startswith("transformers.integrations") for parent in type(callback).__mro__)
