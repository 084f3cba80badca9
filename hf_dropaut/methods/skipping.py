"""Token skipping during a run: which steps skip and how hard, and what the finished model is left with.

A model that only ever skips can be wrong on all tokens. So the first steps read them all, and then one now and again.
Those are also the steps that the networks learn from.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from accelerate.utils import send_to_device
from torch import Tensor

from .. import processes
from ..batches import count_rows, device_of, logits_of, split_labels, to_device, unwrap
from ..heads.sample import spread
from ..layers.config import checked_skip_tokens
from ..skipping.plan import Setting
from ..skipping.refusals import plan_for, recipe_for, refuse, why_not
from ..skipping.skipper import attach_for_now, skipper_of
from ..skipping.teacher import Teacher
from ..skipping.trial import Trial
from .base import Method, Options
from .run import Run

LAST_SHARE = 0.1  # of a run that leaves a stock model, which ends on all tokens
MIN_JUDGED_ROWS = 256
MAX_JUDGED_ROWS = 1024
_MOST_READ_ROWS = 32768  # of the held-out set, which may be an endless stream
_BATCHES_FOR_A_JUDGING_BATCH = 20  # of training
_MOST_LENGTHS = 512


@dataclass(frozen=True)
class Skipping:
    """What token skipping did. Shares are of the blocks' work, in which each token counts once in each block.

    Attributes:
        keeps_networks: Whether the model skips at inference too. If not, it is a stock model.
        skipped_in_training: Over the steps so far, estimated from the lengths of the first rows.
        skipped: In a pass that skips, as the model was left. None until the run has ended.
        metric: What the scores are. None if there are none.
        score_with_skipping: On `rows` held-out rows.
        score_on_all_tokens: On the same rows.
        agreement: The share of those rows on which both passes give the same answer.
        note: Why the model skips less than was asked, as a phrase for a user.
        reason: Why nothing was skipped, likewise.
    """

    keeps_networks: bool
    skipped_in_training: float = 0.0
    skipped: float | None = None
    metric: str | None = None
    score_with_skipping: float | None = None
    score_on_all_tokens: float | None = None
    agreement: float | None = None
    rows: int = 0
    note: str | None = None
    reason: str | None = None

    def __str__(self) -> str:
        if self.reason is not None:
            return f"No tokens are skipped: {self.reason}."
        if self.skipped is None:
            return f"AD networks learn which tokens to skip {'from now on' if self.keeps_networks else 'in training'}."
        parts = [f"Skipping tokens saved {self.skipped_in_training:.0%} of the blocks' work in training."]
        if self.keeps_networks:
            parts.append(f"The model skips {self.skipped:.0%} of it at inference.")
        else:
            parts.append("At inference the model reads all tokens, as a stock one does.")
        if self.note is not None:
            parts.append(f"It skips less than planned: {self.note}.")
        if self.metric is not None:
            parts.append(
                f"On {self.rows:,} held-out rows its {self.metric} is {self.score_with_skipping:.4f} with skipping "
                f"and {self.score_on_all_tokens:.4f} on all tokens."
            )
        return " ".join(parts)


class SkipTokens(Method):
    """It applies where it is asked for, and to any model that has skipping networks."""

    name = "skipping"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        checked_skip_tokens(options.skip_tokens)

    def applies(self, run: Run) -> bool:
        """A model that cannot skip is refused here, before any other method has changed it."""
        if not self.options.skip_tokens and skipper_of(run.model) is None:
            return False
        refuse(why_not(run.model))
        return True

    def begin(self, run: Run) -> None:
        plan = plan_for(run.model, self.options.skip_tokens or True)
        self._run = run
        self._cleanup = ExitStack()
        own = skipper_of(run.model)
        self._skipper = own or attach_for_now(run.model, plan, self._cleanup)
        networks = self._skipper.networks
        self._plan = networks.plan = networks.plan.asking(self.options.skip_tokens)
        self._recipe = recipe_for(self._skipper.encoder)
        self._teacher = Teacher(self._skipper, self._cleanup)
        self._cleanup.callback(setattr, self._skipper, "in_training", None)
        self._lengths: list[int] = []
        self._target: Setting | None = None  # until the warm-up has shown how long the rows are
        self._steps = 0
        self._result = Skipping(keeps_networks=own is not None)
        self._prepare_next_step()

    def step(self, step: int, loss: Tensor | None) -> None:
        self._steps = step
        if self._teacher.is_watching:
            if self._target is None and len(self._lengths) < _MOST_LENGTHS:
                self._lengths += self._teacher.row_lengths()[:_MOST_LENGTHS]
                if len(self._lengths) >= _MOST_LENGTHS and not self._planned().skips:
                    self._set_target()  # no later row would change that, so the rest of the warm-up is spared
            self._skipper.networks.to(device_of(self._run.model))
            self._teacher.teach()
        is_warm = self._teacher.lessons >= self._recipe.warm_up * self._run.total_steps
        if self._target is None and self._lengths and is_warm:
            self._set_target()
        self._prepare_next_step()

    def end(self, kept_step: int) -> None:
        if self._target is None:
            self._result = replace(self._result, reason="the run ended before the networks had learned")
        if not self._target or not self._target.skips:
            return
        self._skipper.networks.use(self._target)
        self._result = replace(
            self._result,
            skipped_in_training=self._skipped_in_training(),
            skipped=self._plan.skipped(self._target, self._lengths),
        )
        if (held_out := self._run.held_out) is not None:
            with self._run.held_out_pass():
                self._judge(self._target, held_out.rows)

    def detach(self) -> None:
        self._cleanup.close()

    def state_dict(self) -> dict[str, Any]:
        networks = self._skipper.networks
        return {
            "skipping_lessons": self._teacher.lessons,
            "skipping_lengths": self._lengths,
            "skipping_has_target": self._target is not None,
            "skipping_weight": networks.weight.clone(),
            "skipping_bias": networks.bias.clone(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """From a state without networks, the warm-up begins again."""
        self._steps = state.get("step", self._steps)
        if "skipping_weight" in state:
            networks = self._skipper.networks
            networks.weight.copy_(state["skipping_weight"])
            networks.bias.copy_(state["skipping_bias"])
            self._teacher.lessons = state["skipping_lessons"]
            self._lengths = list(state["skipping_lengths"])
            if state["skipping_has_target"]:
                self._set_target()
        self._prepare_next_step()

    def result(self) -> Skipping:
        return self._result

    def _planned(self) -> Setting:
        """For the rows so far. It skips nothing if there is little to save."""
        setting = self._plan.setting(self._plan.share, self._lengths)
        return setting if self._plan.is_worthwhile(setting, self._lengths) else Setting()

    def _set_target(self) -> None:
        plan = self._plan
        self._target = self._planned()
        if not self._target.skips:
            self._result = replace(self._result, reason=plan.little_to_save())
            processes.say(str(self._result))
        elif median(self._lengths) <= plan.floor:
            self._result = replace(self._result, note=plan.little_to_save())
            processes.say(f"Few tokens are skipped: {plan.little_to_save()}.")
        self._skipper.networks.use(self._target)

    def _setting_of(self, step: int) -> Setting:
        progress = step / self._run.total_steps
        is_ending_stock = not self._result.keeps_networks and progress > 1 - LAST_SHARE
        past_warm_up = progress - self._recipe.warm_up
        if self._target is None or past_warm_up <= 0 or is_ending_stock or step % self._recipe.full_step_every == 0:
            return Setting()
        ramp = self._recipe.ramp
        return self._target.eased(past_warm_up / ramp) if past_warm_up < ramp else self._target

    def _prepare_next_step(self) -> None:
        step = self._steps + 1
        self._skipper.in_training = self._setting_of(step)
        is_lesson = self._target is None or (self._target.skips and step % self._recipe.full_step_every == 0)
        self._teacher.is_watching = is_lesson

    def _skipped_in_training(self) -> float:
        settings = Counter(map(self._setting_of, range(1, self._steps + 1)))
        return sum(steps * self._plan.skipped(one, self._lengths) for one, steps in settings.items()) / self._steps

    def _judge(self, target: Setting, held_out_rows: int | None) -> None:
        """Score both passes. A model that will skip by default skips less, if skipping costs it accuracy."""
        batches = self._judging_batches()
        if not batches:
            return
        try:
            trial = Trial(self._run.model, self._skipper, batches, self._read, held_out_rows)
        except _UnreadableError:
            return
        outcome = trial.outcome(target)
        result = self._result
        if result.keeps_networks and self._plan.is_default and not trial.loses_little(outcome):
            outcome = trial.eased_until(trial.loses_little, outcome)
            self._skipper.networks.use(outcome.setting)
            result = replace(result, note="more would change too many of its held-out answers")
        self._result = replace(
            result,
            skipped=outcome.skipped,
            metric=None if outcome.score is None else trial.answers.score_name,
            score_with_skipping=outcome.score,
            score_on_all_tokens=trial.full.score,
            agreement=outcome.agreement,
            rows=len(trial.lengths),
        )

    def _judging_batches(self) -> list[Any]:
        """As many as add a few percent to the run, and equally many in each process. They wait on the CPU."""
        run = self._run
        source = iter(run.held_out_batches())
        first = list(itertools.islice(source, 1))
        size = processes.count() * max(1, count_rows(first))
        affordable = size * run.total_steps * run.batches_per_step // _BATCHES_FOR_A_JUDGING_BATCH
        wanted = math.ceil(min(max(affordable, MIN_JUDGED_ROWS), MAX_JUDGED_ROWS) / size)
        batches = _spread_over(itertools.chain(first, itertools.islice(source, _MOST_READ_ROWS // size)), wanted)
        return batches[: min(processes.gathered(len(batches)))]

    def _read(self, batch: Any) -> tuple[Tensor, Tensor | None]:
        """The logits that the user's own loss computes, since only it knows how to run the model on a batch."""
        outputs: list[Any] = []
        with unwrap(self._run.model).register_forward_hook(lambda model, args, output: outputs.append(output)):
            self._run.loss(to_device(self._run.model, batch))
        try:
            (output,) = outputs
            return logits_of(output), split_labels(batch)[1]
        except ValueError:
            raise _UnreadableError from None


def _spread_over(batches: Iterable[Any], count: int) -> list[Any]:
    """At most `count` evenly spaced batches of an unknown number, since a set may be sorted by class."""
    kept: list[Any] = []
    stride = 1
    for index, batch in enumerate(batches):
        if index % stride == 0:
            kept.append(send_to_device(batch, "cpu"))
        if len(kept) == 2 * count:
            kept = kept[::2]
            stride *= 2
    return [kept[index] for index in spread(len(kept), count)]


class _UnreadableError(Exception):
    """The user's loss does not call the model exactly once, or that call returns no logits."""
