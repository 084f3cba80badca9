"""Finding the train, validation and test tables that the settings point to."""

from pathlib import Path

import datasets
from datasets import ClassLabel, Dataset, Features, Image

from ..errors import DropAutError
from .files import IMAGE_SUFFIXES, TABLE_SUFFIXES, Table, read_table, visible
from .settings import DataSettings

DIGITS = "sklearn:digits"
_SPLIT_NAMES = {"train": ("train", "training"), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}


def load_tables(settings: DataSettings) -> dict[str, Table]:
    tables = _named_tables(settings.dataset_name, settings) if settings.dataset_name else {}
    files = {"train": settings.train_file, "validation": settings.validation_file, "test": settings.test_file}
    tables |= {split: read_table(Path(file), settings.file_encoding) for split, file in files.items() if file}
    if "train" not in tables:
        raise DropAutError(f"{settings.dataset_name} has no train split. Name the file with --train_file.")
    return tables


def _named_tables(name: str, settings: DataSettings) -> dict[str, Table]:
    if name == DIGITS:
        return {"train": Table(_digits(), name)}
    path = Path(name)
    if path.is_file():
        return {"train": read_table(path, settings.file_encoding)}
    if (path / "dataset_dict.json").exists():
        return _tables_of(datasets.load_from_disk(name), name)
    if path.is_dir() and (parts := _parts_of(path)):
        return {split: read_table(part, settings.file_encoding) for split, part in parts.items()}
    if not path.is_dir() and (path.is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise DropAutError(f"--dataset_name {name}: no such folder. Give an existing folder or a Hub id.")
    try:
        return _tables_of(datasets.load_dataset(name, settings.dataset_config_name), name)
    except Exception as error:  # the Hub client, the file system and Arrow each raise their own
        raise DropAutError(
            f"--dataset_name {name} cannot be loaded ({error}). Check the id and connection, or give a local folder."
        ) from error


def _parts_of(folder: Path) -> dict[str, Path]:
    """The files or image folders of each split. Empty for a layout that `load_dataset` should read, such as shards."""
    entries = visible(folder)
    readable = [path for path in entries if path.suffix.lower() in TABLE_SUFFIXES or _has_class_folders(path)]
    parts = {split: path for split, names in _SPLIT_NAMES.items() for path in readable if path.stem.lower() in names}
    if "train" in parts:
        return parts
    if len(readable) == 1 and readable[0].is_file():
        return {"train": readable[0]}
    is_class_folders = _has_class_folders(folder) and not (folder / "train").is_dir()
    return {"train": folder} if is_class_folders else {}


def _has_class_folders(folder: Path) -> bool:
    return folder.is_dir() and any(path.suffix.lower() in IMAGE_SUFFIXES for path in folder.glob("*/*"))


def _tables_of(splits: datasets.DatasetDict, name: str) -> dict[str, Table]:
    found = {split: key for split, names in _SPLIT_NAMES.items() for key in splits if key in names}
    return {split: Table(splits[key], f"{name} ({key})", Path(name)) for split, key in found.items()}


def _digits() -> Dataset:
    """The 1,797 images of 8 x 8 pixels that come with scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    features = Features({"image": Image(), "label": ClassLabel(num_classes=10)})
    images = list((digits.images * (255 / 16)).round().astype("uint8"))
    return Dataset.from_dict({"image": images, "label": digits.target.tolist()}, features)
