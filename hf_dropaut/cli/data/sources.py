"""Finding the train, validation and test tables that the settings point to."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from datasets import ClassLabel, Dataset, Features, Image

from hf_dropaut.errors import DropAutError, brief

from .files import IMAGE_SUFFIXES, Table, files_in, joined, read_table, visible
from .formats import TABLE_SUFFIXES, TEXT_SUFFIXES
from .records import ROW, FileOptions, format_of
from .settings import DataSettings

DIGITS = "sklearn:digits"
_SPLIT_NAMES = {"train": ("train", "training"), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}


def load_tables(settings: DataSettings) -> dict[str, Table]:
    tables = _named_tables(settings.dataset_name, settings) if settings.dataset_name else {}
    files = {"train": settings.train_file, "validation": settings.validation_file, "test": settings.test_file}
    for split, file in files.items():
        if file:
            tables[split] = read_table(Path(file), _options(settings, tables))
    if "train" not in tables:
        raise DropAutError(f"{settings.dataset_name} has no train split. Name the file with --train_file.")
    return tables


def _options(settings: DataSettings, earlier: dict[str, Table]) -> FileOptions:
    """A held-out file has the columns of the training file, and may be too short to show it."""
    options = settings.file_options()
    if "train" not in earlier or options.columns:
        return options
    return replace(options, columns=tuple(name for name in earlier["train"].rows.column_names if name != ROW))


def _named_tables(name: str, settings: DataSettings) -> dict[str, Table]:
    if name == DIGITS:
        return {"train": Table(_digits(), name)}
    path = Path(name)
    if path.is_file():
        return {"train": read_table(path, settings.file_options())}
    if (path / "dataset_dict.json").exists():
        return _tables_of(datasets.load_from_disk(name), name)
    if path.is_dir() and (parts := _parts_of(path)):
        tables: dict[str, Table] = {}
        for split, part in parts.items():
            tables[split] = replace(read_table(part, _options(settings, tables)), split=split)
        return _noting(
            tables, [] if path in parts.values() else [entry for entry in visible(path) if entry not in parts.values()]
        )
    if not path.is_dir() and (path.is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise DropAutError(f"--dataset_name {name}: no such folder. Give an existing folder or a Hub id.")
    try:
        builder: Any = datasets.load_dataset_builder(name, settings.dataset_config_name) if path.is_dir() else None
        shards = {
            str(key): list(map(Path, files)) for key, files in ((builder and builder.config.data_files) or {}).items()
        }
        # The library's readers would turn the label 007 into 7, and the text "NA" into nothing.
        is_text = (
            shards
            and not builder.info.features
            and all(format_of(file) in TEXT_SUFFIXES for files in shards.values() for file in files)
        )
        tables = {} if is_text else _tables_of(datasets.load_dataset(name, settings.dataset_config_name), name)
    except Exception as error:  # the Hub client, the file system and Arrow each raise their own
        raise DropAutError(
            f"--dataset_name {name} cannot be loaded ({brief(error)}). "
            "Check the id and connection, or give a local folder."
        ) from error
    keys = {split: key for split, names in _SPLIT_NAMES.items() for key in shards if key in names}
    for split, key in keys.items() if is_text else ():
        options = _options(settings, tables)
        tables[split] = replace(joined([read_table(file, options) for file in shards[key]]), split=key)
    used = {file.resolve() for key in keys.values() for file in shards[key]}
    return _noting(tables, [file for file in files_in(path) if file.resolve() not in used] if used else [])


def _noting(tables: dict[str, Table], ignored: list[Path]) -> dict[str, Table]:
    if "train" in tables:
        tables["train"] = replace(tables["train"], ignored=(*tables["train"].ignored, *map(str, ignored)))
    return tables


def _parts_of(folder: Path) -> dict[str, Path]:
    """The files or image folders of each split. Empty for a layout that `load_dataset` should read, such as shards."""
    entries = visible(folder)
    readable = [path for path in entries if format_of(path) in TABLE_SUFFIXES or _has_class_folders(path)]
    named = {
        split: [
            path for path in readable if path.name.lower().removesuffix(".gz").removesuffix(format_of(path)) in names
        ]
        for split, names in _SPLIT_NAMES.items()
    }
    for split, paths in named.items() if named["train"] else ():
        if len(paths) > 1:
            raise DropAutError(
                f"{folder} has both {paths[0].name} and {paths[1].name} for the {split} split. "
                "Remove one, or name the files with --train_file, --validation_file and --test_file."
            )
    if named["train"]:
        return {split: paths[0] for split, paths in named.items() if paths}
    readable = [path for path in readable if format_of(path) != ".txt"] or readable  # such as a licence
    if len(readable) == 1 and readable[0].is_file():
        return {"train": readable[0]}
    is_class_folders = _has_class_folders(folder) and not (folder / "train").is_dir()
    return {"train": folder} if is_class_folders else {}


def _has_class_folders(folder: Path) -> bool:
    return folder.is_dir() and any(path.suffix.lower() in IMAGE_SUFFIXES for path in folder.glob("*/*"))


def _tables_of(splits: datasets.DatasetDict, name: str) -> dict[str, Table]:
    found = {split: key for split, names in _SPLIT_NAMES.items() for key in splits if key in names}
    unused = tuple(f"the split {key}" for key in splits if key not in found.values())
    return {
        split: Table(splits[key], f"{name} ({key})", Path(name), str(key), ignored=unused)
        for split, key in found.items()
    }


def _digits() -> Dataset:
    """The 1,797 images of 8 x 8 pixels that come with scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    features = Features({"image": Image(), "label": ClassLabel(num_classes=10)})
    images = list((digits.images * (255 / 16)).round().astype("uint8"))
    return Dataset.from_dict({"image": images, "label": digits.target.tolist()}, features)
