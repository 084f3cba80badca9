"""The flags that say where the data are and how to prepare them."""

from dataclasses import dataclass, field
from typing import Any

from hf_dropaut.errors import DropAutError, check_choice

from .formats import CONLL, LINES, TABLE
from .records import FileOptions

TXT_FORMATS = (LINES, TABLE, CONLL)
AUGMENTATIONS = ("flip", "shift", "crop", "rotate", "zoom", "erase")


def flag(default: Any, help_text: str, **argparse_options: str) -> Any:
    return field(default=default, metadata={"help": help_text, **argparse_options})


def check_range(settings: object, low: float, high: float, *names: str) -> None:
    """Each named setting is None, or at least `low` and under `high`."""
    for name in names:
        if (value := getattr(settings, name)) is not None and not low <= value < high:
            upper = "" if high == float("inf") else f" and under {high}"
            raise DropAutError(f"--{name} {value}: use a number that is at least {low}{upper}.")


@dataclass
class DataSettings:
    dataset_name: str | None = flag(None, "A Hub id, or a folder of data files or of class folders of images.")
    dataset_config_name: str | None = flag(None, "The Hub data set's configuration.")
    train_file: str | None = flag(None, "A table, a CoNLL or text file, or a folder of class folders of images.")
    validation_file: str | None = flag(None, "Like --train_file. Without one, validation is carved from train.")
    test_file: str | None = flag(None, "Like --train_file. Without one, test is carved from train.")
    file_encoding: str = flag("utf-8-sig", "The encoding of text files.")
    text_column: str | None = flag(None, "Inferred when unambiguous, as are the other columns.")
    text_pair_column: str | None = flag(None, "The second text of a sentence pair.")
    image_column: str | None = flag(None, "A column of images, or of paths relative to the file.")
    label_column: str | None = flag(None, "The column of labels, or of a language model's answers.")
    validation_fraction: float = flag(0.1, "The share of train that is carved for validation.")
    test_fraction: float = flag(0.1, "The share of train that is carved for test when there is no test split.")
    max_train_samples: int | None = flag(None, "Train on a stratified random sample of this size.")
    max_eval_samples: int | None = flag(None, "The same for validation and test.")
    max_test_samples: int | None = flag(None, "The same for test alone, in place of --max_eval_samples.")
    max_length: int | None = flag(None, "Texts are cut to this many tokens. Default: the model's limit, up to 512.")
    clean_text: bool = flag(False, "Strip HTML tags and repeated spaces, and lower-case, as the paper does for IMDb.")
    no_image_normalization: bool = flag(False, "From scratch: only scale pixels to [0, 1], as the MNIST runs do.")
    label_noise: float = flag(0.0, "For experiments: the share of train and validation labels to draw at random.")
    augmentation: list[str] | None = flag(None, f"Any of {', '.join(AUGMENTATIONS)}; or none.")
    split_copies: bool = flag(False, "Let copies of a row fall into different splits, which inflates the scores.")
    header: str | None = flag(None, "yes or no: whether a table's first row names its columns. Else they are 0, 1, ...")
    sheet: str | None = flag(None, "The sheet of a workbook.")
    txt_format: str | None = flag(None, f"What a text file holds: {', '.join(TXT_FORMATS)}. Default: what it shows.")
    tag_names: list[str] | None = flag(None, "The names of a tagger's tags 0, 1, 2 and so on, as in O B-PER I-PER.")

    def file_options(self) -> FileOptions:
        names = (self.text_column, self.text_pair_column, self.image_column, self.label_column)
        header = None if self.header is None else self.header == "yes"
        return FileOptions(self.file_encoding, header, self.sheet, self.txt_format, tuple(filter(None, names)))

    def check(self) -> None:
        if bool(self.dataset_name) == bool(self.train_file):
            raise DropAutError(
                "Say where the data are with one of --dataset_name and --train_file, or pick a --recipe."
            )
        if self.image_column and (self.text_column or self.text_pair_column):
            raise DropAutError("--image_column and the text columns exclude each other. Give one kind.")
        check_choice("--header", self.header or "yes", ("yes", "no"))
        check_choice("--txt_format", self.txt_format or LINES, TXT_FORMATS)
        check_range(self, 0.0001, 0.5, "validation_fraction", "test_fraction")
        check_range(self, 1, float("inf"), "max_train_samples", "max_eval_samples", "max_test_samples")
        check_range(self, 0, 1, "label_noise")
        check_range(self, 4, float("inf"), "max_length")
        for name in self.augmentation or ():
            check_choice("--augmentation", name, (*AUGMENTATIONS, "none"))
        try:
            "".encode(self.file_encoding)
        except LookupError:
            raise DropAutError(
                f"--file_encoding {self.file_encoding} is unknown. Try utf-8, utf-16 or cp1252."
            ) from None
