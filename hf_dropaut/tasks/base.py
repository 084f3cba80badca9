"""`Task`: all that training, scoring, predicting and the model card ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..data.batching import Batch, Examples
from ..data.settings import DataSettings
from ..data.splits import Split, Splits
from ..errors import DropAutError


@dataclass(frozen=True)
class Head:
    """A task's model for texts or for images: its Auto class, the configs that has, its pipeline and an example."""

    auto_class: Any
    configs: Container[type]
    pipeline: str
    example: str


@dataclass(frozen=True)
class Metric:
    title: str
    style: str = ".4f"
    higher_is_better: bool = False


class Task(ABC):
    name: str  # for --task
    noun: str  # what its model is called
    verb: str  # and what that does to its inputs
    heads: Mapping[str, Head]  # by "texts" or "images"
    metrics: Mapping[str, Metric]  # the first is the headline
    loss_metric = "log_loss"  # the one among them that training lowers
    has_classes = False  # one class for each example, which scale vectors and Monte Carlo scores need

    @property
    def headline(self) -> str:
        return next(iter(self.metrics))

    def merit(self, scores: Mapping[str, float], metric: str = "accuracy") -> tuple[float, float]:
        """Higher is better: by `metric`, or by the headline if the task lacks that, and then by the loss."""
        name = self.loss_metric if metric == "loss" else metric if metric in self.metrics else self.headline
        return scores[name] if self.metrics[name].higher_is_better else -scores[name], -scores[self.loss_metric]

    def head(self, config: Any, is_image: bool) -> Head:
        inputs = "images" if is_image else "texts"
        head = self.heads.get(inputs)
        if head is None or type(config) not in head.configs:
            remedy = f"Try {head.example}." if head else "Choose another --task."
            raise DropAutError(f"The data are {inputs}, which a {config.model_type} model cannot {self.verb}. {remedy}")
        return head

    def recognises(self, config: Any) -> bool:
        """Whether a saved model is this task's. One that no task recognises is taken for a classifier."""
        return False

    @abstractmethod
    def splits(self, settings: DataSettings, seed: int) -> Splits:
        """Read the data, and find the columns."""

    @abstractmethod
    def examples(self, split: Split, processor: Any, augmentation: Sequence[str]) -> Examples: ...

    @abstractmethod
    def configure(self, config: Any, classes: Sequence[str]) -> None:
        """Adapt a model's config to the data."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch, smoothing: float) -> Tensor:
        """A mean over the batch."""

    @abstractmethod
    def measure(self, model: nn.Module, batch: Batch, samples: int) -> Tensor:
        """A row of figures for each example; by Monte Carlo if `samples` is not 0."""

    @abstractmethod
    def summarise(self, rows: np.ndarray) -> dict[str, float]:
        """The metrics, from all the rows of `measure`."""

    @abstractmethod
    def predict(
        self, model: Any, processor: Any, batch: Any, samples: int | None, mean: str
    ) -> Iterator[dict[str, Any]]:
        """What `hf-dropaut predict` prints for each input."""

    @abstractmethod
    def usage(self, is_image: bool, pairs: bool) -> str:
        """The arguments of a call of the pipeline, for the model card."""
