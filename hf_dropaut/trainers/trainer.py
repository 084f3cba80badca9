"""`steer(trainer)`: a callback, and a wrapper of this one trainer's `train`, since no callback hears of a failure."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from .. import processes
from ..errors import DropAutError
from ..files import atomic_write
from ..methods import Outlook, states
from ..methods.dropout.checks import check_optimizer
from ..patching.adapters import save_sites_with_prompts
from ..patching.migrations import format_1
from ..sites.pretrained import is_pretrained
from ..steering import Steering
from .attributes import replaced
from .held_out import choose_held_out
from .rows import is_indexable
from .set_aside import SetAside, check_loader_reads, set_aside
from .trainer_run import TrainerRun, TrainingLosses

STATE_KEY = "hf_dropaut"
_LIBRARIES = ("transformers", "trl", "sentence_transformers")  # whose loaders read `train_dataset`
_START = "<!-- hf_dropaut -->"
_END = "<!-- /hf_dropaut -->"


def steer_trainer(trainer: Trainer, steering: Steering, held_out: Any, epochs: float | None, holds_out: bool) -> None:
    """`held_out` and `epochs` are those of `steer`. Without `holds_out`, the run uses no held-out data."""
    if any(isinstance(callback, SteerTraining) for callback in trainer.callback_handler.callbacks):
        raise DropAutError("This trainer is already steered. Call steer once.")
    if any(hasattr(trainer, name) for name in ("reward_funcs", "reward_model")):
        raise DropAutError(
            f"{type(trainer).__name__} learns from rewards, and its loss says nothing about overfitting. "
            "Train without steer, or steer the supervised run that comes before it."
        )
    callback = SteerTraining(trainer, steering, held_out, epochs, holds_out)
    save_sites_with_prompts(trainer.model)
    compiler = trainer.accelerator.state.dynamo_plugin
    if compiler.dynamic is None and getattr(trainer.model, "main_input_name", None) == "input_ids":
        compiler.dynamic = True  # compile once for texts of all lengths
    trainer.add_callback(callback)
    train = trainer.train

    @wraps(train)
    def steered_train(*args: Any, **kwargs: Any) -> Any:
        with callback.around_training(args[0] if args else kwargs.get("resume_from_checkpoint")):
            return train(*args, **kwargs)

    trainer.train = steered_train
    _describe_in_cards(trainer, steering)


def _describe_in_cards(trainer: Trainer, steering: Steering) -> None:
    """Add the summary to the trainer's own model card, and to the one that PEFT saves with an adapter."""
    create_model_card = trainer.create_model_card
    save_model = trainer.save_model

    def describe(folder: str) -> None:
        if steering.history and trainer.is_world_process_zero():
            _add_to_card(folder, steering.summary())

    @wraps(create_model_card)
    def create_with_summary(*args: Any, **kwargs: Any) -> None:
        create_model_card(*args, **kwargs)
        describe(trainer.args.output_dir)

    @wraps(save_model)
    def save_with_summary(output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        save_model(output_dir, *args, **kwargs)
        if hasattr(trainer.model, "create_or_update_model_card"):
            describe(output_dir or trainer.args.output_dir)

    trainer.create_model_card = create_with_summary
    trainer.save_model = save_with_summary


class SteerTraining(TrainerCallback):
    """Hand each step to a `Steering`. It runs first, so that the trackers see what it adds to the logs."""

    def __init__(
        self, trainer: Trainer, steering: Steering, held_out: Any, epochs: float | None, holds_out: bool
    ) -> None:
        self.trainer = trainer
        self.steering = steering
        self._given = held_out
        self._epochs = epochs
        self._holds_out = holds_out
        self._held_out: Any = None
        self._copies = 0
        self._is_pretrained: bool | None = None
        self._set_aside: SetAside | None = None
        self._resume_from: str | bool | None = None
        self._choose_held_out()

    @contextmanager
    def around_training(self, resume_from: str | bool | None) -> Iterator[None]:
        """The run ends here, and not in `on_train_end`, after which a callback or a subclass may load other weights."""
        trainer = self.trainer
        self._resume_from = resume_from
        if self._is_pretrained is None:  # before a checkpoint is loaded, and before the weights are sharded
            self._is_pretrained = is_pretrained(trainer.model)
        if self._chosen_for[0] is not trainer.train_dataset or self._chosen_for[1] is not trainer.eval_dataset:
            self._choose_held_out()
        self._set_aside = self._set_rows_aside()
        self._losses = TrainingLosses(trainer)
        handler = trainer.callback_handler
        handler.callbacks = [self, *(callback for callback in handler.callbacks if callback is not self)]
        with ExitStack() as cleanup:
            cleanup.callback(self.steering.abandon)
            if self._set_aside is not None:
                cleanup.enter_context(replaced(trainer, "train_dataset", self._set_aside.rest))
            with self._losses.recording(), replaced(trainer, "save_model", self._saving_state(trainer.save_model)):
                yield
            state = trainer.state
            has_best = trainer.args.load_best_model_at_end and state.best_model_checkpoint is not None
            self.steering.close(kept_step=state.best_global_step if has_best else state.global_step)
        # The Hub has the last checkpoint, which lacks whatever was done to the weights since.
        has_pushed = getattr(trainer, "push_in_progress", None) is not None  # only the first process has the attribute
        if trainer.args.push_to_hub and processes.of_the_first(has_pushed):
            trainer.push_to_hub()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        trainer = self.trainer
        loader = parts["train_dataloader"]
        check_optimizer(trainer.model, parts["optimizer"])
        dataset = self._held_out
        origin: str | None = "eval_dataset" if self._given is None else "held_out"
        if self._set_aside is not None:
            dataset, origin = self._set_aside.held_out, None
            if not self._has_stock_loader():
                check_loader_reads(loader, self._set_aside.rest)
        self._run = TrainerRun(
            self._losses,
            loader,
            dataset,
            origin=origin,
            copies=self._copies,
            epochs=self._epochs,
            is_pretrained=bool(self._is_pretrained),
        )
        self._run.require_held_out_loss()
        self.steering.begin(self._run)
        if state.global_step:
            saved = state.stateful_callbacks.get(STATE_KEY) or format_1.callback_state(state.stateful_callbacks)
            checkpoint = get_last_checkpoint(args.output_dir) if self._resume_from is True else self._resume_from
            self.steering.load_state_dict(saved | {"step": state.global_step}, Path(checkpoint) if checkpoint else None)
        self.steering.announce()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.steering.step(self._run.training_loss(state.global_step))

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._run.steps_per_pass is None and not control.should_training_stop:  # a stream has run out
            self._run.steps_per_pass = state.global_step

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        if "loss" not in logs and "train_loss" not in logs:
            return
        added = {"strength": self.steering.strength}
        added |= {f"drop_rate_{kind}": rate for kind, rate in self.steering.rates.items()}
        for last in self.steering.history[-1:]:
            added["steering_train_loss"] = last.loss
            if last.held_out_loss is not None:
                added["held_out_loss"] = last.held_out_loss
        logs |= added
        state.log_history[-1] |= added

    def _saving_state(self, save_model: Callable[..., None]) -> Callable[..., None]:
        """Every checkpoint begins with `save_model`, also one on SIGTERM, of which no callback hears."""

        def save_with_state(output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
            state = self.trainer.state
            if output_dir and Path(output_dir).name == f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}":
                state.stateful_callbacks[STATE_KEY], tensors = self.steering.data_and_tensors()
                if self.trainer.args.should_save:
                    states.save_tensors(Path(output_dir), tensors)
            save_model(output_dir, *args, **kwargs)

        return save_with_state

    def _choose_held_out(self) -> None:
        trainer = self.trainer
        self._held_out, self._copies = choose_held_out(trainer, self._given) if self._holds_out else (None, 0)
        self._chosen_for = (trainer.train_dataset, trainer.eval_dataset)

    def _set_rows_aside(self) -> SetAside | None:
        """Rows of the training set, if the run has no held-out data and a method needs some."""
        trainer = self.trainer
        args = trainer.args
        if not self._holds_out or self._held_out is not None or trainer.train_dataset is None:
            return None
        rows = len(trainer.train_dataset) if is_indexable(trainer.train_dataset) else 0
        epochs = args.num_train_epochs
        if args.max_steps > 0:
            rows_per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            epochs = args.max_steps * rows_per_step / max(rows, 1)
        # A loader of the user's own may be refused if rows are set aside, and a few spare rows are not worth that.
        spare_rows = rows if self._has_stock_loader() else 0
        outlook = Outlook(trainer.model, bool(self._is_pretrained), spare_rows, self._epochs or epochs)
        share = processes.of_the_first(self.steering.held_out_share(outlook))  # the others may lack the weights
        if not share:
            return None
        parted = set_aside(trainer.train_dataset, args.train_batch_size, args.seed, share)
        return None if parted.held_out is None else parted

    def _has_stock_loader(self) -> bool:
        return self.trainer.get_train_dataloader.__module__.partition(".")[0] in _LIBRARIES


def _add_to_card(folder: str | Path, summary: str) -> None:
    """Put a run's summary at the end of the folder's card, in place of any earlier one."""
    card = Path(folder, "README.md")
    if not card.is_file():
        return
    text = re.sub(f"{_START}.*?{_END}", "", card.read_text(encoding="utf-8"), flags=re.DOTALL).rstrip()
    quoted = "\n".join(f"    {line}" for line in summary.splitlines())
    section = f"{_START}\n## What hf_dropaut did\n\nThis run used `hf_dropaut.steer`.\n\n{quoted}\n{_END}"
    with atomic_write(card) as draft:
        draft.write_text(f"{text}\n\n{section}\n", encoding="utf-8")
