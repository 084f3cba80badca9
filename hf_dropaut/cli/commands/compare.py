"""`hf-dropaut compare`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_dropaut.errors import DropAutError

from ..comparison.methods import DEFAULT, GRID, HELP, SEARCHES, STOCK, STRENGTHS, parse
from ..comparison.report import REPORT_FILES, write_report
from ..comparison.runs import run_all
from ..comparison.summary import summarise, verdict
from ..comparison.table import lock_of, read_runs
from ..data.settings import flag
from ..ignored_flags import check_comparison
from ..storage.ownership import check_ours, staged
from ..training.arguments import Parser, settings_from
from ..training.settings import TrainSettings, split_commas
from ..training.setup import task_of

METHODS = (STOCK, DEFAULT)
SEEDS = (1, 2, 3)


@dataclass
class CompareSettings(TrainSettings):
    """Say whether steering helps, or compare other methods. Run it again to resume, or to add methods or seeds."""

    methods: list[str] | None = flag(None, f"Any of {HELP}. Default: {' '.join(METHODS)}.")
    seeds: list[int] | None = flag(None, f"Default: {' '.join(map(str, SEEDS))}.")
    baseline: str | None = flag(None, "The method that differences are taken from. Default: stock, or else the first.")


def main(argv: Sequence[str]) -> None:
    for line in compare(argv):
        print(line, flush=True)


def compare(argv: Sequence[str]) -> Iterator[str]:
    """Yields a line about each run, then the table, and last the verdict."""
    flags = Parser(CompareSettings, "hf-dropaut compare").given(argv)
    methods = split_commas(flags.pop("methods", None)) or list(METHODS)
    baseline = flags.pop("baseline", None) or (STOCK if STOCK in methods else methods[0])
    seeds = list(dict.fromkeys(flags.pop("seeds", SEEDS)))
    if not all(0 <= seed < 2**31 for seed in seeds):
        raise DropAutError(f"--seeds: use whole numbers from 0 to {2**31 - 1}.")
    base = settings_from(flags)
    check_comparison(base, flags)
    task = task_of(base)
    rivals = [method for method in methods if method != baseline]
    searched = [member for name in (GRID, STRENGTHS) if name in methods for member in SEARCHES[name]]
    methods = list(dict.fromkeys([*searched, baseline, *methods]))
    if base.output_dir is None:
        raise DropAutError("Say where the comparison should go with --output_dir.")
    folder = Path(base.output_dir if "output_dir" in flags else f"{base.output_dir}-compare")
    check_ours(folder, REPORT_FILES)

    yield from run_all(base, methods, seeds, folder)
    runs = read_runs(folder)
    rows = summarise(runs, methods, seeds, baseline, task)
    conclusion = None
    if rivals:
        judged = DEFAULT if DEFAULT in rivals else rivals[-1]
        skips_tokens = bool(base.dropaut().skip_tokens) and DEFAULT in (parse(judged)[0], parse(baseline)[0])
        sentence = verdict(runs, judged, seeds, baseline, task, weighs_time=skips_tokens)
        conclusion = f"{judged} against {baseline}: {sentence}"
    with lock_of(folder), staged(folder, replaces_all=False) as stage:
        text = write_report(stage, rows, seeds, baseline, task, conclusion)
    yield f"\n{text}\nSaved to {folder}"
    if conclusion:
        yield f"\n{conclusion}"
