"""`Task`: all that training, scoring, predicting and the model card ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers as tf
from torch import Tensor, nn

from hf_dropaut.batches import logits_of, run
from hf_dropaut.errors import DropAutError
from hf_dropaut.inference import mc_predict

from ..data.batching import Batch, Examples, load_batches
from ..data.files import Table
from ..data.images import ImageExamples
from ..data.report import describe_columns
from ..data.settings import DataSettings
from ..data.splits import Reader, Split, Splits, load_splits
from ..data.text import TextExamples

Inputs = Sequence[Sequence[Any]]  # one or two columns of texts, or one of images
Predictions = Iterator[dict[str, Any]]  # one for each row, with the answer first
_SHOWN_CHARACTERS = 200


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


CLASSIFIER_HEADS = {
    "texts": Head(
        tf.AutoModelForSequenceClassification,
        tf.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        "text-classification",
        "google-bert/bert-base-uncased",
    ),
    "images": Head(
        tf.AutoModelForImageClassification,
        tf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
        "image-classification",
        "google/vit-base-patch16-224",
    ),
}


def quoted(text: str) -> str:
    """On one line, and without the middle of a long text."""
    half = _SHOWN_CHARACTERS // 2
    return repr(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}")


def uncertainties(model: nn.Module, batch: Any, samples: int | None, mean: str) -> dict[str, Tensor]:
    """What --samples adds to the predictions of classes."""
    if samples is None:
        return {}
    sampled = mc_predict(model, batch, samples=samples, mean=mean)
    return {"predictive_entropy": sampled.predictive_entropy, "mutual_information": sampled.mutual_information}


def logits_for(model: nn.Module, batch: Any) -> Tensor:
    return logits_of(run(model, batch)[0]).float()


class Task(ABC):
    name: str  # for --task
    noun: str  # what its model is called
    verb: str  # and what that does to its inputs
    reader = Reader()
    heads: Mapping[str, Head] = CLASSIFIER_HEADS  # by "texts" or "images"
    problem_type: str | None = None  # as in a saved model's config
    class_suffixes: tuple[str, ...] = ()  # that tell a saved model which has no problem_type
    metrics: Mapping[str, Metric]  # the first is the headline
    loss_metric = "log_loss"  # the one among them that training lowers
    names_outputs = True  # whether the card lists `id2label`
    has_classes = False  # one class for each example, which scale vectors and Monte Carlo scores need
    has_coverage = False  # whether it has `misses` and `covering`
    takes_pairs = True  # whether it can read a second text
    writes_text = False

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
        if problem_type := getattr(config, "problem_type", None):  # its class may be the one that it was tuned from
            return problem_type == self.problem_type
        return any(name.endswith(self.class_suffixes) for name in config.architectures or ())

    def suits(self, table: Table, settings: DataSettings) -> bool:
        """Whether the data leave no doubt that they are for this task. Those that suit none are for classification."""
        return False

    def check_inferred(self, table: Table, settings: DataSettings) -> None:  # noqa: B027
        """Refuse data that were taken to be for this task, but might as well be for another."""

    def splits(self, settings: DataSettings, seed: int) -> Splits:
        return load_splits(settings, seed, self.reader)

    def examples(self, split: Split, processor: Any, augmentation: Sequence[str]) -> Examples:
        if split.columns.is_image:
            return ImageExamples(split, processor, augmentation)
        return TextExamples(split, processor)

    def configure(self, config: Any, splits: Splits) -> None:
        """Adapt a model's config to the data."""
        config.id2label = dict(enumerate(splits.classes))
        config.label2id = {name: index for index, name in config.id2label.items()}
        config.problem_type = self.problem_type

    def prepare(self, model: Any, processor: Any) -> None:  # noqa: B027
        """Adapt a model that is about to be trained."""

    def describe(self, splits: Splits, examples: Examples, processor: Any, *, is_inferred: bool) -> str:
        """One line on what was understood. It shows a training row, so it is printed and never stored."""
        batch = examples.batch([0])
        if "pixel_values" in batch:
            seen = "{2} x {1} pixels".format(*batch["pixel_values"][0].shape)
        else:
            seen = quoted(processor.decode(batch["input_ids"][0]))
        task = self.name + (" (inferred from the data; --task chooses another)" if is_inferred else "")
        target = self.target_of(batch, splits.classes, processor)
        return f"Task: {task}. {describe_columns(splits.train)}. Example: {seen} -> {target}"

    def target_of(self, batch: Batch, classes: Sequence[str], processor: Any) -> str:
        """What the model is to learn from a batch's first example."""
        return quoted(classes[int(batch["labels"][0])])

    def in_label_units(self, model: nn.Module, outputs: Tensor) -> Tensor:
        """The outputs of a model in training, as the finished model would give them."""
        return outputs

    def finish(self, model: Any) -> None:  # noqa: B027
        """Make a trained model ready for saving."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch, smoothing: float) -> Tensor:
        """A mean over the batch."""

    @abstractmethod
    def measure(self, model: nn.Module, batch: Batch, samples: int) -> Tensor:
        """A row of figures for each example; by Monte Carlo if `samples` is not 0."""

    def measurements(
        self, model: nn.Module, examples: Examples, batches: Sequence[np.ndarray], samples: int = 0, workers: int = 0
    ) -> Iterator[Tensor]:
        """The figures of each batch, which is given as the indices of its examples."""
        for batch in load_batches(examples, batches, workers=workers):
            yield self.measure(model, batch, samples)

    @abstractmethod
    def summarise(self, rows: np.ndarray) -> dict[str, float]:
        """The metrics, from all the rows of `measure`."""

    def inputs_of(self, config: Any, rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> list[list[Any]]:
        """The columns that `predict` gets for these rows of a file."""
        return [[row.get(name) for row in rows] for name in names]

    @abstractmethod
    def predict(self, model: Any, processor: Any, inputs: Inputs, samples: int | None, mean: str) -> Predictions:
        """What the `predict` command gives. `samples` adds Monte Carlo uncertainties, and changes no other figure."""

    def misses(self, rows: np.ndarray) -> np.ndarray:
        """The conformal score of each row of `measure`: how far the prediction was from the truth."""
        raise NotImplementedError

    def covering(self, prediction: Mapping[str, Any], threshold: float) -> dict[str, Any]:
        """What --coverage adds to a row of `predict`: all that would miss by no more than `threshold`."""
        raise NotImplementedError

    def usage(self, is_image: bool, pairs: bool, config: Any = None) -> str:
        """The arguments of a call of the pipeline, for the model card."""
        text = '{"text": "The first text.", "text_pair": "The second."}' if pairs else '"The text to classify."'
        return 'Image.new("RGB", (224, 224))' if is_image else f"{text}, truncation=True"
