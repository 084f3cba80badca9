"""`fit_skipping`: teach a finished classifier which tokens it can do without."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from ..batches import count_rows, held_out_pass, logits_of, run, unwrap
from ..errors import DropAutError
from ..heads.sample import sample_batches
from ..patching.patch import add_skipping
from ..skipping.answers import Answers
from ..skipping.refusals import plan_for
from ..skipping.skipper import Skipper, all_tokens, attach_for_now, networks_of
from ..skipping.teacher import Teacher
from ..skipping.trial import TOO_MANY_CHANGES, Trial

MIN_ROWS = 8
MAX_ROWS = 512
_ROWS_FOR_ONE_TO_FIT = 5


@dataclass(frozen=True)
class SkippingFit:
    """What `fit_skipping` did.

    Attributes:
        skipped: The share of the blocks' work that the model now skips, on rows that the networks were not fitted to.
        agreement: The share of those rows whose answer is the one that all tokens give. A regressor's answer is the
            same within a quarter of the standard deviation of its outputs.
        rows: How many such rows there were.
        way: Whether skipped tokens "drop" out, "pool" into one, "merge" with kept ones, or "cluster".
        reason: Why the model skips nothing, as a phrase for a user. None if it skips.
    """

    skipped: float
    agreement: float
    rows: int
    way: str | None = None
    reason: str | None = None

    def __str__(self) -> str:
        if self.reason is not None:
            return f"The model skips no tokens: {self.reason}."
        return (
            f"The model skips {self.skipped:.0%} of its blocks' work. Its answer is the same on {self.agreement:.1%} "
            f"of {self.rows:,} rows that the networks were not fitted to."
        )


def fit_skipping(model: nn.Module, batches: Iterable[Any] | Any, skip_tokens: bool | float = True) -> SkippingFit:
    """Give a finished classifier or regressor networks that skip tokens, in place. No other weight changes.

    The networks are fitted to the model's own answers on a fifth of the rows, and judged on the others.
    With several processes, call it in all of them.

    Args:
        model: A stock or patched model. Any skipping networks that it has are fitted anew.
        batches: A few hundred rows like those that it will serve, such as a `DataLoader`. Each batch is a mapping
            of keyword arguments, a tensor, or `(inputs, labels)`. No label is used. Of more than 512 rows, some
            are left out, evenly if their number is known.
        skip_tokens: The share of the blocks' work to skip. With True it is the default, or the one that the model was
            patched with. The default is lowered, even to nothing, where too many answers would change.
    """
    if skip_tokens is False:
        raise DropAutError("skip_tokens=False leaves nothing to fit. Use True, or the share of the work to skip.")
    model = unwrap(model)
    kept_networks = networks_of(model)
    plan = plan_for(model, skip_tokens)
    if kept_networks is not None:
        plan = kept_networks.plan.asking(skip_tokens)

    # The fit is made on networks of its own, so that a failure leaves the model as it came.
    with held_out_pass(model, batches), all_tokens(model), ExitStack() as cleanup:
        to_fit, to_judge = _divided(batches)
        skipper = attach_for_now(model, plan, cleanup)
        _teach(model, skipper, to_fit)
        fit = _choose_setting(model, skipper, to_fit, to_judge)
    networks = add_skipping(model, skip_tokens)
    networks.plan = plan
    networks.load_state_dict(skipper.networks.state_dict())
    return fit


def _divided(batches: Any) -> tuple[list[Any], list[Any]]:
    """The rows to fit to and those to judge by. They alternate, since a set may be sorted by class."""
    to_fit: list[Any] = []
    to_judge: list[Any] = []
    rows = 0
    for batch in sample_batches([batches] if isinstance(batches, Tensor) else batches, MAX_ROWS):
        size = count_rows(batch)
        is_fitted = (rows + torch.arange(size)) % _ROWS_FOR_ONE_TO_FIT == 0
        rows += size
        for part, is_in_part in ((to_fit, is_fitted), (to_judge, ~is_fitted)):
            if is_in_part.any():
                part.append(recursively_apply(partial(_rows_of, is_in_part), batch))
    if rows < MIN_ROWS:
        raise DropAutError(f"The batches hold {rows} rows, and fitting takes at least {MIN_ROWS}. Give a few hundred.")
    return to_fit, to_judge


def _rows_of(is_wanted: Tensor, values: Tensor) -> Tensor:
    return values[is_wanted] if values.shape[:1] == is_wanted.shape else values


def _read(model: nn.Module, batch: Any) -> tuple[Tensor, None]:
    return logits_of(run(model, batch)[0]), None


def _teach(model: nn.Module, skipper: Skipper, batches: Sequence[Any]) -> None:
    """One lesson on all the rows. The weights are frozen meanwhile, so their gradients stay as they are."""
    with ExitStack() as cleanup, torch.enable_grad():
        for parameter in model.parameters():
            cleanup.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        teacher = Teacher(skipper, cleanup)
        teacher.is_watching = True
        for batch in batches:
            logits, _ = _read(model, batch)
            Answers.of(model, logits.shape[-1]).conviction(logits).backward()
        teacher.teach()


def _choose_setting(model: nn.Module, skipper: Skipper, to_fit: Sequence[Any], to_judge: Sequence[Any]) -> SkippingFit:
    """The way is chosen on the rows that were fitted to, and a default's share on the others."""
    plan = skipper.networks.plan
    trial = Trial(model, skipper, to_judge, partial(_read, model))
    rows = len(trial.lengths)
    settings = [plan.setting(plan.share, trial.lengths, way) for way in plan.ways]
    if not plan.is_worthwhile(settings[0], trial.lengths):
        return SkippingFit(0.0, 1.0, rows, reason=plan.little_to_save())
    outcome = trial.outcome(Trial(model, skipper, to_fit, partial(_read, model)).best_of(settings).setting)
    if plan.is_default:
        outcome = trial.eased_until(trial.changes_little, outcome)
    if not outcome.setting.skips:
        return SkippingFit(0.0, 1.0, rows, reason=TOO_MANY_CHANGES)
    skipper.networks.use(outcome.setting)
    return SkippingFit(outcome.skipped, outcome.agreement, rows, outcome.setting.way)
