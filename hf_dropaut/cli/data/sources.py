"""Finding the train, validation and test tables that the settings point to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import datasets
from datasets import ClassLabel, Dataset, Features, Image

from hf_dropaut.errors import DropAutError, brief

from .files import Table, joined, read_table
from .formats import TABLE_SUFFIXES, TEXT_SUFFIXES
from .image_folders import files_in, image_folders, visible
from .names import SPLIT_NAMES, split_named_by
from .records import FileOptions, format_of
from .settings import DataSettings

DIGITS = "sklearn:digits"


def load_tables(settings: DataSettings) -> dict[str, Table]:
    name, folder = settings.dataset_name, Path(settings.train_file or "")
    tables = _named_tables(name, settings) if name else {}
    if not name and folder.is_dir() and (parts := _split_paths(folder)):
        tables = _read_splits(parts, settings, visible(folder))
    files = {"train": settings.train_file, "validation": settings.validation_file, "test": settings.test_file}
    for split, file in files.items():
        if file and not (split == "train" and tables):
            tables[split] = read_table(Path(file), _options(settings, tables))
    if "train" not in tables:
        raise DropAutError(f"{name} has no train split. Name the file with --train_file.")
    return tables


def _options(settings: DataSettings, earlier: dict[str, Table]) -> FileOptions:
    """A held-out file has the columns of the training file, and may be too short to show it."""
    options = settings.file_options()
    if "train" not in earlier or options.columns:
        return options
    return replace(options, columns=tuple(earlier["train"].names))


def _named_tables(name: str, settings: DataSettings) -> dict[str, Table]:
    path = Path(name)
    if name == DIGITS:
        return {"train": Table(_digits(), name)}
    if path.is_file():
        return {"train": read_table(path, settings.file_options())}
    if (path / "dataset_dict.json").exists():
        return _tables_of(datasets.load_from_disk(name), name)
    if path.is_dir() and (parts := _split_paths(path) or _only_split(path)):
        return _read_splits(parts, settings, [] if parts["train"] == [path] else visible(path))
    if not path.is_dir() and (path.is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise DropAutError(f"--dataset_name {name}: no such folder. Give an existing folder or a Hub id.")
    try:
        builder = datasets.load_dataset_builder(name, settings.dataset_config_name)
        found = (path.is_dir() and builder.config.data_files) or {}
        shards = {split: list(map(Path, found[key])) for split, key in _keys_of(found).items()}
        files = [file for part in shards.values() for file in part]
        if not files or builder.info.features or any(format_of(file) not in TEXT_SUFFIXES for file in files):
            tables = _tables_of(datasets.load_dataset(name, settings.dataset_config_name), name)
            return _noting_unused(tables, files, files_in(path) if files else ())
    except Exception as error:  # the Hub client, the file system and Arrow each raise their own
        raise DropAutError(
            f"--dataset_name {name} cannot be loaded ({brief(error)}). "
            "Check the id and connection, or give a local folder."
        ) from error
    return _read_splits(shards, settings, files_in(path))  # the library would read 007 as 7, and "NA" as nothing


def _read_splits(parts: Mapping[str, list[Path]], settings: DataSettings, found: Iterable[Path]) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for split, paths in parts.items():
        tables[split] = replace(joined([read_table(path, _options(settings, tables)) for path in paths]), split=split)
    return _noting_unused(tables, [path for paths in parts.values() for path in paths], found)


def _noting_unused(tables: dict[str, Table], used: Sequence[Path], found: Iterable[Path]) -> dict[str, Table]:
    read = {place.resolve() for path in used for place in (path, path.parent)}
    unused = tuple(str(path) for path in found if path.resolve() not in read)
    return {split: replace(table, ignored=table.ignored + unused) for split, table in tables.items()}


def _split_paths(folder: Path) -> dict[str, list[Path]]:
    """The file, or the folder of class folders, that is named after each split. Empty if train has none."""
    parts: dict[str, list[Path]] = {}
    for split, names in SPLIT_NAMES.items():
        paths = [path for path in visible(folder) if split_named_by(path.name) == split and path.is_dir()]
        paths = [path for path in paths if path.name.lower() in names] or paths
        paths = [path / path.name if visible(path) == [path / path.name] else path for path in paths]  # as unzipped
        paths = [path for path in paths if _has_classes(path, parts.get("train", []))]
        files = {name + suffix for name in names for suffix in TABLE_SUFFIXES}
        paths += [path for path in visible(folder) if path.name.lower().removesuffix(".gz") in files]
        if len(paths) > 1:
            raise DropAutError(
                f"{folder} has both {paths[0].name} and {paths[1].name} for the {split} split. "
                "Remove one, or name the files with --train_file, --validation_file and --test_file."
            )
        if paths and (split == "train" or parts):
            parts[split] = paths
    return parts


def _has_classes(folder: Path, trained_on: Sequence[Path]) -> bool:
    """A single folder of images is a class only if training has it too."""
    classes = image_folders(folder)
    return len(classes) > 1 or any((train / only.name).is_dir() for train in trained_on for only in classes)


def _only_split(folder: Path) -> dict[str, list[Path]]:
    """The one table, or the class folders. Empty for a layout that `load_dataset` should read, such as shards."""
    files = [path for path in visible(folder) if format_of(path) in TABLE_SUFFIXES]
    tables = [path for path in files if format_of(path) != ".txt"]  # which may be a licence
    if len(tables) != 1 and len(image_folders(folder)) > 1 and not any(folder.glob("*/metadata.*")):
        return {"train": [folder]}
    return {"train": tables or files} if len(tables or files) == 1 else {}


def _keys_of(splits: Iterable[str]) -> dict[str, str]:
    """A data set's own name for each of our splits."""
    return {split: key for split, names in SPLIT_NAMES.items() for key in splits if key in names}


def _tables_of(splits: datasets.DatasetDict, name: str) -> dict[str, Table]:
    keys = _keys_of(splits)
    unused = tuple(f"the split {key}" for key in splits if key not in keys.values())
    return {
        split: Table(splits[key], f"{name} ({key})", Path(name), str(key), ignored=unused)
        for split, key in keys.items()
    }


def _digits() -> Dataset:
    """The 1,797 images of 8 x 8 pixels that come with scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    features = Features({"image": Image(), "label": ClassLabel(num_classes=10)})
    images = list((digits.images * (255 / 16)).round().astype("uint8"))
    return Dataset.from_dict({"image": images, "label": digits.target.tolist()}, features)
