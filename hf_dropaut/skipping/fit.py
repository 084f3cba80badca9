"""`fit_skipping`: teach a finished classifier which tokens it can do without."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..batches import count_rows, held_out_pass, logits_of, run, unwrap
from ..errors import DropAutError
from ..heads.sample import sample_batches
from ..patching.patch import add_skipping
from ..progress import with_progress
from .answers import LIST_LENGTH, Answers
from .attach import detach, lent, new_scorers, scorers_of
from .families import backbones_in, class_name, classifier_in, family_of
from .guard import unjudged_note
from .refusals import config_for, refuse
from .scorers import TokenScorers
from .teacher import Teacher
from .trial import MOST_SEARCHED_ROWS, Trial, best_merge_method, rows_of

MIN_ROWS = 8
MAX_ROWS = 512
_ROWS_FOR_ONE_TO_FIT = 5


@dataclass(frozen=True)
class SkippingFit:
    """What `fit_skipping` did.

    Attributes:
        skipped: The share of the blocks' work that the model now skips, on rows that the scorers were not fitted to.
        agreement: The share of those rows whose answer is the one that all tokens give.
        rows: How many such rows there were.
        way: Whether skipped tokens "drop" out, "pool" into one, "merge" with kept ones, or "cluster".
        reason: Why the model skips nothing, as a phrase for a user. None if it skips.
        same_means: What counted as the same answer, with any tolerance.
        unjudged: The classes that the model predicted for too few rows to judge each on its own.
    """

    skipped: float
    agreement: float
    rows: int
    way: str | None = None
    reason: str | None = None
    same_means: str = ""
    unjudged: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.reason is not None:
            return f"The model skips no tokens: {self.reason}."
        return (
            f"The model skips {self.skipped:.0%} of its blocks' work. Against reading all tokens, it gives "
            f"{self.same_means} on {self.agreement:.1%} of {self.rows:,} held-out rows. {unjudged_note(self.unjudged)}"
        ).strip()


def fit_skipping(model: nn.Module, batches: Iterable[Any] | Any, skip_tokens: bool | float = True) -> SkippingFit:
    """Give a finished classifier or regressor token scorers, in place. No other weight changes.

    The scorers are fitted to the model's own answers on a fifth of the rows, and judged on the others.
    With several processes, call it in all of them.

    Args:
        model: A stock or patched model, or a `CrossEncoder`. Any scorers that it has are fitted anew.
        batches: A few hundred rows like those that it will serve, such as a `DataLoader`. Each batch is a mapping
            of keyword arguments, a tensor, or `(inputs, labels)`. Labels are not needed, and only show what kind of
            output a config without a `problem_type` has. It samples 512 rows, and searches 4,096 for rare classes.
        skip_tokens: The share of the blocks' work to skip. With True it is the default, or the one that the model was
            patched with. The default is lowered, even to nothing, where too many answers would change.
    """
    if skip_tokens is False:
        raise DropAutError("skip_tokens=False leaves nothing to fit. Use True, or the share of the work to skip.")
    model = tensor_model(model)
    config = config_for(model, skip_tokens)
    kept = scorers_of(model)
    is_outdated = kept is not None and kept.skip_config.depth != config.depth
    if kept is not None and not is_outdated:
        config = kept.skip_config.asking(skip_tokens)

    # The fit is made on scorers of its own, so that a failure leaves the model as it came.
    (backbone,) = backbones_in(model)
    fitted = new_scorers(backbone, config)
    with held_out_pass(model, batches), lent(backbone, scorers=fitted):
        fit = _fit(model, fitted, batches)
    if is_outdated:
        detach(model)
    with torch.inference_mode(False):
        scorers = add_skipping(model, skip_tokens)
    scorers.skip_config = config
    with torch.inference_mode(scorers.weight.is_inference()):
        scorers.load_state_dict(fitted.state_dict())
    if fit.unjudged and config.is_default:
        warnings.warn(f"{unjudged_note(fit.unjudged)} To judge them, give more rows of each class.", stacklevel=2)
    return fit


def tensor_model(model: nn.Module) -> nn.Module:
    """The module that takes batches of tensors: inside distributed or compiled wrappers, or a `CrossEncoder`."""
    model = unwrap(model)
    return classifier_in(model) if class_name(model).startswith("sentence_transformers.") else model


def read_logits(model: nn.Module, batch: Any) -> Tensor:
    return logits_of(run(model, batch)[0])


def sampled(batches: Any, most_rows: int) -> Iterator[Any]:
    for batch in sample_batches([batches] if isinstance(batches, Tensor) else batches, most_rows):
        if not count_rows(batch):
            raise DropAutError(
                f"A batch is a {type(batch).__name__} that holds no tensor. Tokenise texts or process images first, "
                'as in tokenizer(texts, padding=True, truncation=True, return_tensors="pt").'
            )
        yield batch


def _fit(model: nn.Module, scorers: TokenScorers, batches: Any) -> SkippingFit:
    """The merge method is chosen on the rows that were fitted to, and a default's share on the others."""
    config, read = scorers.skip_config, partial(read_logits, model)
    to_fit, to_judge = _divided(list(sampled(batches, MAX_ROWS)))
    trial = Trial(model, to_judge, read)
    rows, answers = trial.guard.rows, trial.guard.answers
    rates = config.rates(config.share, trial.lengths)
    if not config.is_worthwhile(rates, trial.lengths):
        return SkippingFit(0.0, 1.0, rows, reason=config.little_to_save())
    _teach(model, scorers, to_fit, answers)
    rates = best_merge_method(model, to_fit, read, config, rates)
    if config.is_default:
        trial.add_rare_classes(sampled(batches, MOST_SEARCHED_ROWS), to_fit)
        rates, judgement = trial.safe_rates(config, rates, lambda judgement: judgement.changes_little)
    else:
        judgement = trial.judge(rates)
    if not rates.skips:
        reason = f"even with a little skipping, too many rows or a class would not get {answers}"
        return SkippingFit(0.0, 1.0, rows, reason=reason)
    scorers.use(rates)
    skipped = config.skipped(rates, trial.lengths)
    return SkippingFit(skipped, judgement.agreement, rows, rates.merge_method, None, str(answers), trial.guard.unjudged)


def _divided(batches: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The rows to fit to and those to judge by. They alternate, since a set may be sorted by class.

    Where there are enough, they do so in whole lists, so that a query's passages are ranked together.
    """
    sizes = [count_rows(batch) for batch in batches]
    if (rows := sum(sizes)) < MIN_ROWS:
        raise DropAutError(f"The batches hold {rows} rows, and fitting takes at least {MIN_ROWS}. Give a few hundred.")
    run_length = LIST_LENGTH if rows >= 2 * LIST_LENGTH * _ROWS_FOR_ONE_TO_FIT else 1
    is_fitted = (torch.arange(rows) // run_length % _ROWS_FOR_ONE_TO_FIT == 0).split(sizes)
    to_fit = [rows_of(batch, mask) for batch, mask in zip(batches, is_fitted, strict=True) if mask.any()]
    to_judge = [rows_of(batch, ~mask) for batch, mask in zip(batches, is_fitted, strict=True) if not mask.all()]
    return to_fit, to_judge


def _teach(model: nn.Module, scorers: TokenScorers, batches: Sequence[Any], answers: Answers) -> None:
    """One lesson on all the rows. The weights are frozen meanwhile, so their gradients stay as they are."""
    (backbone,) = backbones_in(model)
    teacher = Teacher(scorers, family_of(backbone).prefix_of(backbone))
    with ExitStack() as cleanup, torch.enable_grad(), lent(backbone, watch=teacher.steps):
        for parameter in model.parameters():
            if parameter.requires_grad:
                cleanup.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        for batch in with_progress(batches, "Fitting the token scorers", unit="batch"):
            if (logits := read_logits(model, batch)).requires_grad:
                answers.conviction(logits).backward()
    teacher.teach()
    if not scorers.has_learned:
        refuse("no usable gradient reaches its tokens, as in a quantised model. Fit it in floating point first")
