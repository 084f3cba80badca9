"""Token skipping during a run: which steps skip and how much, and what the finished model is left with.

A model that only ever skips can be wrong on all tokens. So the first steps read them all, and then one now and again.
Those are also the steps that the token scorers learn from.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

from torch import Tensor

from .. import processes
from ..batches import count_rows, device_of
from ..layers.config import checked_skip_tokens
from ..methods.base import Method, Options
from ..methods.run import Run
from .attach import lent, new_scorers, scorers_of
from .backbones import loop_state
from .calls import as_call, calls_for, read_call, spread_over
from .config import KeepRates
from .families import Inputs, backbones_in, family_of
from .guard import unjudged_note
from .refusals import config_for, defaults_for
from .teacher import Teacher
from .trial import MOST_SEARCHED_ROWS, Trial, best_merge_method

LAST_SHARE = 0.1  # of a run that leaves a stock model, which ends on all tokens
JUDGED_ROWS = (256, 1024)  # the least and the most, at the end of a run
CHOOSING_ROWS = (32, 256)  # the same for the choice of a merge method, after the warm-up
_LEAST_ROWS_TO_CHOOSE = 8
_MOST_READ_ROWS = 32768  # of the held-out set, which may be an endless stream
_MOST_LENGTHS = 512
_RAMP_LEVELS = 3  # each has its own shapes, and its own compiled graph


@dataclass(frozen=True)
class Skipping:
    """What token skipping did. Shares are of the blocks' work, in which each token counts once in each block."""

    keeps_networks: bool  # whether the model keeps its token scorers, and skips at inference. If not, it is stock.
    skipped_in_training: float = 0.0  # over the steps so far, estimated from the lengths of the first rows
    skipped: float | None = None  # in a pass that skips, as the model was left. None until the run has ended.
    way: str | None = None  # whether skipped tokens "drop" out, "pool" into one, "merge" with kept ones, or "cluster"
    rows: int = 0  # how many the result was checked on
    is_held_out: bool = True  # if not, they are training rows
    metric: str | None = None  # what the two scores on those rows are. None if there are none.
    score_with_skipping: float | None = None
    score_on_all_tokens: float | None = None
    agreement: float | None = None  # the share of those rows on which both passes give the same answer
    same_means: str = ""  # what counted as the same answer
    unjudged: tuple[str, ...] = ()  # the classes that the model predicted for too few rows to judge each on its own
    note: str | None = None  # why the model skips less than was asked, as a phrase for a user
    reason: str | None = None  # why nothing was skipped, likewise

    def __str__(self) -> str:
        if self.reason is not None:
            return f"No tokens are skipped: {self.reason}."
        if self.skipped is None:
            return f"The model learns which tokens to skip{'' if self.keeps_networks else ' in training'}."
        parts = [f"Skipping tokens saved {self.skipped_in_training:.0%} of the blocks' work in training."]
        if self.keeps_networks:
            parts.append(f"The model skips {self.skipped:.0%} of it at inference.")
        else:
            parts.append("At inference the model reads all tokens, as a stock one does.")
        if self.note is not None:
            parts.append(f"It skips less than planned: {self.note}.")
        rows = f"{self.rows:,} " + ("held-out rows" if self.is_held_out else "training rows (none were held out)")
        if self.metric is not None:
            parts.append(
                f"On {rows} its {self.metric} is {self.score_with_skipping:.4f} with skipping "
                f"and {self.score_on_all_tokens:.4f} on all tokens."
            )
        elif self.agreement is not None:
            parts.append(f"Skipping gives {self.same_means} as all tokens do on {self.agreement:.1%} of {rows}.")
        return " ".join([*parts, unjudged_note(self.unjudged)]).strip()


class SkipTokens(Method):
    """It applies where it is asked for, and to any model that has token scorers."""

    name = "skipping"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        checked_skip_tokens(options.skip_tokens)

    def applies(self, run: Run) -> bool:
        """A model that cannot skip is refused here, before any other method has changed it."""
        if not self.options.skip_tokens and scorers_of(run.model) is None:
            return False
        self._config = config_for(run.model, self.options.skip_tokens or True)
        return True

    def begin(self, run: Run) -> None:
        (backbone,) = backbones_in(run.model)
        kept = scorers_of(run.model)
        self._run = run
        self._scorers = kept or new_scorers(backbone, self._config)
        self._config = self._scorers.skip_config = self._scorers.skip_config.asking(self.options.skip_tokens)
        self._defaults = defaults_for(backbone)
        self._teacher = Teacher(self._scorers, family_of(backbone).prefix_of(backbone))
        self._lengths: list[int] = []
        self._target: KeepRates | None = None  # until the warm-up has shown how long the rows are
        self._steps = 0
        self._result = Skipping(keeps_networks=kept is not None)
        self._latest_call: Inputs | None = None
        self._training_calls: deque[Inputs] = deque()
        self._cleanup = ExitStack()
        listener = partial(self._listen, device_of(backbone)) if run.held_out is None else None
        fields = {"scorers": self._scorers, "in_training": None, "watch": None, "listener": listener}
        self._cleanup.enter_context(lent(backbone, **fields))
        self._state = loop_state(backbone)
        self._prepare_next_step()

    def step(self, step: int, loss: Tensor | None) -> None:
        self._steps = step
        if self._latest_call is not None:
            self._training_calls.append(self._latest_call)
            if len(self._training_calls) * count_rows(self._latest_call) > 2 * JUDGED_ROWS[0]:
                self._training_calls.popleft()
        if self._state.watch is not None:
            if self._target is None and len(self._lengths) < _MOST_LENGTHS:
                self._lengths += self._teacher.row_lengths()[:_MOST_LENGTHS]
                if len(self._lengths) >= _MOST_LENGTHS and not self._planned().skips:
                    self._set_target(KeepRates())  # no later row would change that, so the warm-up ends here
            self._scorers.to(device_of(self._run.model))
            self._teacher.teach()
        is_warm = self._teacher.lessons >= self._defaults.warm_up * self._run.total_steps
        if self._target is None and self._lengths and is_warm and self._scorers.has_learned:
            self._set_target(self._with_best_method(self._planned()))
        self._prepare_next_step()

    def end(self, kept_step: int) -> None:
        if self._target is None:
            self._scorers.reset_parameters()
            self._result = replace(self._result, reason="the run ended before the token scorers had learned")
        elif self._target.skips:
            self._result = replace(self._result, skipped_in_training=self._skipped_in_training())
            with self._run.held_out_pass():
                self._judge(self._target if self._scorers.has_learned else KeepRates())

    def detach(self) -> None:
        self._cleanup.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "skipping_lessons": self._teacher.lessons,
            "skipping_lengths": self._lengths,
            "skipping_has_target": self._target is not None,
            "skipping_way": (self._target or self._config).merge_method,
            "skipping_weight": self._scorers.weight.clone(),
            "skipping_bias": self._scorers.bias.clone(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """From a state without scorers, the warm-up begins again."""
        self._steps = state.get("step", self._steps)
        if "skipping_weight" in state:
            self._scorers.weight.copy_(state["skipping_weight"])
            self._scorers.bias.copy_(state["skipping_bias"])
            self._teacher.lessons = state["skipping_lessons"]
            self._lengths = list(state["skipping_lengths"])
            if state["skipping_has_target"]:
                self._set_target(self._planned(state.get("skipping_way")))  # format 4 had the config's own
        self._prepare_next_step()

    def result(self) -> Skipping:
        return self._result

    def _listen(self, device: Any, inputs: Inputs) -> None:
        self._latest_call = as_call(inputs, device)

    def _planned(self, merge_method: str | None = None) -> KeepRates:
        """For the rows so far. They skip nothing if there is little to save."""
        rates = self._config.rates(self._config.share, self._lengths, merge_method)
        return rates if self._config.is_worthwhile(rates, self._lengths) else KeepRates()

    def _with_best_method(self, rates: KeepRates) -> KeepRates:
        run = self._run
        with run.held_out_pass():
            calls = self._calls(CHOOSING_ROWS, share_of_run=0.01, is_spread=False) if rates.skips else []
            if sum(processes.gathered(sum(map(count_rows, calls)))) < _LEAST_ROWS_TO_CHOOSE:
                return rates
            return best_merge_method(run.model, calls, partial(read_call, run), self._config, rates)

    def _set_target(self, rates: KeepRates) -> None:
        self._target = rates
        self._scorers.use(rates)
        if not rates.skips:
            self._result = replace(self._result, reason=self._config.little_to_save())
            processes.say(str(self._result))
        elif median(self._lengths) <= self._config.floor:
            self._result = replace(self._result, note=self._config.little_to_save())
            processes.say(f"Few tokens are skipped: {self._config.little_to_save()}.")

    def _rates_of(self, step: int) -> KeepRates:
        defaults, progress = self._defaults, step / self._run.total_steps
        is_ending_stock = not self._result.keeps_networks and progress > 1 - LAST_SHARE
        past_warm_up = progress - defaults.warm_up
        if self._target is None or past_warm_up <= 0 or is_ending_stock or step % defaults.full_step_every == 0:
            return KeepRates()
        level = round(_RAMP_LEVELS * past_warm_up / defaults.ramp) if past_warm_up < defaults.ramp else _RAMP_LEVELS
        return self._target.eased(level / _RAMP_LEVELS)

    def _prepare_next_step(self) -> None:
        step = self._steps + 1
        is_lesson = self._target is None or (self._target.skips and step % self._defaults.full_step_every == 0)
        self._state.in_training = self._rates_of(step)
        self._state.watch = self._teacher.steps if is_lesson else None

    def _skipped_in_training(self) -> float:
        counts = Counter(map(self._rates_of, range(1, self._steps + 1)))
        return sum(steps * self._config.skipped(rates, self._lengths) for rates, steps in counts.items()) / self._steps

    def _judge(self, target: KeepRates) -> None:
        """Score both passes. A model that will skip by default skips less if that costs it, or cannot be checked."""
        run, config, result = self._run, self._config, self._result
        is_guarded = result.keeps_networks and config.is_default
        calls = self._calls(JUDGED_ROWS, share_of_run=0.05, is_spread=True)
        if not calls:
            self._scorers.use(rates := KeepRates() if is_guarded else target)
            note = "skipping could not be checked, since the loss did not run the model on any held-out row"
            self._result = replace(result, skipped=config.skipped(rates, self._lengths), note=note)
            return
        trial = Trial(run.model, calls, partial(read_call, run), run.held_out.rows if run.held_out else None)
        if is_guarded and not run.is_sharded:  # whose processes must make equally many passes
            trial.add_rare_classes(calls_for(run, self._held_out(MOST_SEARCHED_ROWS)))
        if is_guarded:
            rates, judgement = trial.safe_rates(config, target, lambda judgement: judgement.loses_little)
        else:
            rates, judgement = target, trial.judge(target)
        self._scorers.use(rates)
        self._result = replace(
            result,
            skipped=config.skipped(rates, trial.lengths),
            way=rates.merge_method if rates.skips else None,
            rows=trial.guard.rows,
            is_held_out=run.held_out is not None,
            metric=judgement.metric,
            score_with_skipping=judgement.score,
            score_on_all_tokens=trial.judge(KeepRates()).score,
            agreement=judgement.agreement,
            same_means=str(trial.guard.answers),
            unjudged=trial.guard.unjudged if is_guarded and rates.skips else (),
            note=result.note if rates == target else "more could change too many answers, in all rows or in one class",
        )

    def _calls(self, limits: tuple[int, int], *, share_of_run: float, is_spread: bool) -> list[Any]:
        """Calls on about this share of the rows that the run trains on, and equally many in each process."""
        run = self._run
        first = list(self._training_calls)[:1] or list(self._held_out(1))
        size = processes.count() * max(1, count_rows(first))
        rows = min(max(size * run.total_steps * run.batches_per_step * share_of_run, limits[0]), limits[1])
        wanted = math.ceil(rows / size)
        if run.held_out is None:
            calls = list(self._training_calls)[-wanted:]
        else:
            calls = list(calls_for(run, spread_over(self._held_out(_MOST_READ_ROWS if is_spread else rows), wanted)))
        return calls[: min(processes.gathered(len(calls)))]

    def _held_out(self, rows: float) -> Iterator[Any]:
        """This process's batches among the first `rows` held-out rows."""
        for batch in self._run.held_out_batches() if self._run.held_out else ():
            yield batch
            rows -= processes.count() * max(1, count_rows(batch))
            if rows <= 0:
                return
