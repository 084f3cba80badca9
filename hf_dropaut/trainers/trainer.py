"""`steer(trainer)`: a callback, and a wrapper of this one trainer's `train`, since no callback hears of a failure."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from ..errors import DropAutError
from ..heads import why_not_change_head
from ..patching.adapters import save_sites_with_prompts
from ..patching.migrations import format_1
from ..steering import Steering
from ..steering.checks import check_optimizer
from ..steering.pretrained import is_pretrained
from .attributes import replaced
from .average import AdapterAverage, is_adapted_language_model
from .finish import add_to_card
from .head_start import started_head
from .held_out import checked, prepared
from .rows import is_indexable
from .set_aside import SHARE, Split, check_loader_reads, set_aside
from .trainer_run import TrainerRun, TrainingLosses

STATE_KEY = "hf_dropaut"
SHARE_TO_CALIBRATE = 0.01  # of the training set, which is set aside for a temperature alone
ROWS_TO_CALIBRATE = 200  # if that makes at least this many
_LIBRARIES = ("transformers", "trl", "sentence_transformers")  # whose loaders read `train_dataset`


@dataclass(frozen=True)
class Options:
    """The arguments of `steer` that only the adapter needs.

    Attributes:
        has_schedule: Whether the strengths are given, so that no examples are held out.
        is_asked: Whether the user has asked for updates or for dropout, whatever the model and the run.
    """

    held_out: Any
    epochs: float | None
    calibrate: bool
    head_start: bool
    average: bool
    has_schedule: bool
    is_asked: bool


def steer_trainer(trainer: Trainer, steering: Steering, options: Options) -> None:
    if any(isinstance(callback, SteerTraining) for callback in trainer.callback_handler.callbacks):
        raise DropAutError("This trainer is already steered. Call steer once.")
    if any(hasattr(trainer, name) for name in ("reward_funcs", "reward_model")):
        raise DropAutError(
            f"{type(trainer).__name__} learns from rewards, and its loss says nothing about overfitting. "
            "Train without steer, or steer the supervised run that comes before it."
        )
    if not options.has_schedule:
        checked(trainer, options.held_out)
    save_sites_with_prompts(trainer.model)
    callback = SteerTraining(trainer, steering, options)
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
            add_to_card(folder, steering.summary())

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


class SaveSteeringState(TrainerCallback):
    """Put the steering state into each checkpoint. It runs last, since any other callback may ask for one."""

    def __init__(self, steering: Steering) -> None:
        self.steering = steering

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_save or control.should_evaluate:
            state.stateful_callbacks[STATE_KEY] = self.steering.state_dict()

    on_epoch_end = on_step_end


class SteerTraining(TrainerCallback):
    """Hand each step to a `Steering`. It runs first, so that the trackers see what it adds to the logs."""

    def __init__(self, trainer: Trainer, steering: Steering, options: Options) -> None:
        self.trainer = trainer
        self.steering = steering
        self.options = options
        self._is_pretrained: bool | None = None
        self._split: Split | None = None
        self._resume_from: str | bool | None = None

    @contextmanager
    def around_training(self, resume_from: str | bool | None) -> Iterator[None]:
        trainer = self.trainer
        self._resume_from = resume_from
        if self._is_pretrained is None:  # before a checkpoint is loaded, and before the weights are sharded
            self._is_pretrained = is_pretrained(trainer.model)
        with ExitStack() as cleanup:
            self._choose_held_out()
            if self._split is not None:
                cleanup.enter_context(replaced(trainer, "train_dataset", self._split.rest))
            self._losses = TrainingLosses(trainer)
            cleanup.enter_context(self._losses.recording())
            handler = trainer.callback_handler
            others = [callback for callback in handler.callbacks if callback is not self]
            handler.callbacks = [self, *others, SaveSteeringState(self.steering)]
            cleanup.callback(trainer.remove_callback, SaveSteeringState)
            cleanup.callback(self.steering.abandon)
            yield

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        trainer = self.trainer
        loader = parts["train_dataloader"]
        check_optimizer(trainer.model, parts["optimizer"])
        if self._split is not None and trainer.get_train_dataloader.__module__.partition(".")[0] not in _LIBRARIES:
            check_loader_reads(loader, self._split.rest)
        self._run = TrainerRun(
            self._losses,
            loader,
            self._held_out,
            self._origin,
            epochs=self.options.epochs,
            calibrate=self.options.calibrate,
            average=self._new_average(state),
        )
        self._run.check()
        self.steering.begin(self._run, is_pretrained=bool(self._is_pretrained))
        if state.global_step:
            saved = state.stateful_callbacks.get(STATE_KEY) or format_1.callback_state(state.stateful_callbacks)
            self.steering.load_state_dict(saved | {"step": state.global_step})
        elif self.options.head_start and self._is_pretrained:
            self.steering.note_start(started_head(self._run, loader))
        self.steering.announce()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.steering.step(self._run.training_loss(state.global_step))
        if self._run.average:
            self._run.average.update(state.global_step)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._run.average and args.should_save:
            self._run.average.save(Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"))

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

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        has_best = args.load_best_model_at_end and state.best_model_checkpoint is not None
        self.steering.close(kept_step=state.best_global_step if has_best else state.global_step)

    def _new_average(self, state: TrainerState) -> AdapterAverage | None:
        """None unless a held-out loss can judge the mean, and the user has not asked for the best checkpoint."""
        trainer = self.trainer
        is_wanted = self.options.average and self._is_pretrained and not trainer.args.load_best_model_at_end
        can_judge = self._held_out is not None and not hasattr(trainer, "ref_model")
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if not (is_wanted and can_judge and is_adapted_language_model(trainer.model)) or is_sharded:
            return None
        average = AdapterAverage(trainer.model, state.max_steps)
        if state.global_step and self._resume_from:
            is_latest = self._resume_from is True
            average.load(Path(get_last_checkpoint(trainer.args.output_dir) if is_latest else str(self._resume_from)))
        return average

    def _choose_held_out(self) -> None:
        trainer = self.trainer
        given = self.options.held_out
        self._split = None
        self._held_out = None if self.options.has_schedule else checked(trainer, given)
        self._origin = "eval_dataset" if given is None else "held_out"
        if given is not None:
            self._held_out = prepared(trainer, self._held_out)
        elif self._held_out is None and (share := self._share_to_set_aside()):
            split = set_aside(trainer.train_dataset, trainer.args.train_batch_size, trainer.args.seed, share)
            self._split = None if split.held_out is None else split
            self._held_out = split.held_out
            self._origin = "the training set, which are set aside and not trained on"

    def _share_to_set_aside(self) -> float:
        """Rows cost accuracy, so none go unless they can steer, or are few and give a temperature."""
        trainer = self.trainer
        args = trainer.args
        if self.options.has_schedule or trainer.train_dataset is None:
            return 0.0
        rows = len(trainer.train_dataset) if is_indexable(trainer.train_dataset) else 0
        epochs = args.num_train_epochs
        if args.max_steps > 0:
            rows_per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            epochs = args.max_steps * rows_per_step / max(rows, 1)
        if self.options.is_asked or (not self._is_pretrained and (self.options.epochs or epochs) > 1):
            return SHARE
        has_stock_loader = trainer.get_train_dataloader.__module__.partition(".")[0] in _LIBRARIES
        is_cheap = SHARE_TO_CALIBRATE * rows >= ROWS_TO_CALIBRATE and has_stock_loader
        calibrates = self.options.calibrate and not why_not_change_head(trainer.model)
        return SHARE_TO_CALIBRATE if calibrates and is_cheap else 0.0
