"""Refusing flags that would change nothing, since whoever gave them expects otherwise."""

from collections.abc import Collection, Mapping

from hf_dropaut.errors import DropAutError

from .formats import CONLL, LINES, SHEET, TABLE
from .settings import DataSettings
from .splits import Splits


def check_data_flags(settings: DataSettings, splits: Splits, task: str, *, is_pretrained: bool) -> None:
    columns = splits.train.columns
    check_file_flags(settings, {part.table.layout for part in splits.parts().values()})
    reasons: dict[str, str] = {}
    if columns.is_image:
        reasons |= dict.fromkeys(("max_length", "clean_text"), "the data are images")
        if is_pretrained:
            reasons["no_image_normalization"] = "a pretrained model keeps its own image processor"
    else:
        reasons |= dict.fromkeys(("image_column", "no_image_normalization"), f"--task {task} reads texts here")
        if set(settings.augmentation or ()) - {"none"}:
            reasons["augmentation"] = "the data are texts"
    if len(columns.inputs) < 2:
        reasons["text_pair_column"] = f"--task {task} reads one column of these data"
    if not columns.tag_names:
        reasons["tag_names"] = f"--task {task} has no tags"
    if not settings.dataset_name:
        reasons["dataset_config_name"] = "there is no --dataset_name"
    refuse_given(settings, reasons)


def check_file_flags(settings: DataSettings, layouts: Collection[str | None]) -> None:
    reasons = {}
    if SHEET not in layouts:
        reasons["sheet"] = "no file is a workbook"
    if settings.txt_format not in layouts:
        reasons["txt_format"] = "no file is a .txt file"
    if not {TABLE, SHEET, LINES} & set(layouts):
        reasons["header"] = "a CoNLL file has none" if CONLL in layouts else "the data name their own columns"
    refuse_given(settings, reasons)


def refuse_given(flags: object, reasons: Mapping[str, str]) -> None:
    """`reasons` says, for each flag that would be ignored, why."""
    for name, reason in reasons.items():
        if getattr(flags, name):
            raise DropAutError(f"--{name} would be ignored: {reason}. Leave it out, also of any recipe.")
