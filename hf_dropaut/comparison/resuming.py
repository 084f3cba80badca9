"""Telling whether a stored run is the very run that `compare` is about to train."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace

from .building import TrainerSource
from .fingerprint import fingerprint, fingerprint_options
from .replay import Replay, replay, replay_differences
from .store import RunStore, ScoredRun


class Resumption:
    """The stored runs, as today's trainers see them. Both runs of a seed share one replay, which is not steered."""

    def __init__(
        self, path: str | os.PathLike[str], source: TrainerSource, test: object, options: Mapping[str, object]
    ) -> None:
        self._store = RunStore(path)
        self._source = source
        self._test = test
        self._options = options
        self._by_seed: dict[int, tuple[dict[str, str], dict[str, str], Replay]] = {}

    def find(self, seed: int, is_steered: bool) -> tuple[ScoredRun | None, list[str]]:
        """Return the stored run, or else None and the parts in which the nearest one differs."""
        setup, figures = self._identify(seed, is_steered)
        stored = [run for run in self._store.read() if (run.seed, run.is_steered) == (seed, is_steered)]
        by_run = []
        for run in stored:
            if run.replay is None:
                continue
            differences = [name for name in setup if run.setup.get(name) != setup[name]]
            differences = differences or replay_differences(run.replay, figures)
            if not differences:
                return run, []
            by_run.append(differences)
        if stored and not by_run:
            warnings.warn(
                f"Runs in {self._store.path} hold no losses to replay, so they are trained again. "
                "Their scores stay in the file.",
                stacklevel=2,
            )
        return None, min(by_run, key=len, default=[])

    def add(self, run: ScoredRun) -> None:
        setup, figures = self._identify(run.seed, run.is_steered)
        self._store.add(replace(run, setup=setup, replay=figures))

    def _identify(self, seed: int, is_steered: bool) -> tuple[dict[str, str], Replay]:
        if seed not in self._by_seed:
            with self._source.trainer(seed) as trainer:
                setup = fingerprint(trainer, self._test)
                self._by_seed[seed] = (setup, fingerprint_options(self._options), replay(trainer, self._test))
        setup, of_options, figures = self._by_seed[seed]
        return (setup | of_options if is_steered else setup), figures
