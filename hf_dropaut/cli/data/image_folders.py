"""Images in one folder for each class."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hf_dropaut.errors import DropAutError
from hf_dropaut.saved.checksum import file_hash

from .names import split_named_by
from .records import ROW, Rows

IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_IMAGES_COMPARED = 5


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def files_in(folder: Path) -> Iterator[Path]:
    """At any depth, in order, without hidden ones."""
    for path in visible(folder):
        yield from files_in(path) if path.is_dir() else [path]


def images_in(folder: Path) -> Iterator[Path]:
    return (path for path in files_in(folder) if path.suffix.lower() in IMAGE_SUFFIXES)


def image_folders(root: Path) -> list[Path]:
    """The folders in `root` that hold an image, at any depth."""
    return [folder for folder in visible(root) if folder.is_dir() and any(images_in(folder))]


def class_rows(root: Path) -> Rows:
    """A row for each image, with its class."""
    folders = image_folders(root)
    for path in visible(root):
        if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
            raise DropAutError(f"{path} lies outside the class folders. Move it into the folder of its class.")
    if not folders:
        raise DropAutError(f"{root} holds no images. Use one folder for each class, as in {root / 'cat' / '1.jpg'}.")
    inner = [{folder.name for folder in image_folders(outer)} for outer in folders]
    splits = {split_named_by(folder.name) for folder in folders}
    if len(set.intersection(*inner)) > 1 or ("train" in splits and None not in splits):
        raise DropAutError(
            f"{root}: its folders, such as {folders[0].name}, look like splits and not like classes. Name them with "
            "--train_file, --validation_file and --test_file, each with one folder of images for each class."
        )
    by_class = {folder: sorted(images_in(folder)) for folder in folders}
    _refuse_copied_folders(by_class)
    images = ((path, folder) for folder, paths in by_class.items() for path in paths)
    for number, (path, folder) in enumerate(images, 1):
        yield {"image": str(path.absolute()), "label": folder.name, ROW: number}


def _refuse_copied_folders(by_class: Mapping[Path, Sequence[Path]]) -> None:
    """An archive that was unpacked inside itself, a backup, or "cat - Copy" must not become a class."""
    classes = {folder.name for folder in by_class}
    first_with: dict[tuple[str, ...], Path] = {}
    for folder, paths in by_class.items():
        inside = {name for path in paths for name in path.relative_to(folder).parent.parts}
        if len(inside & classes - {folder.name}) > 1:
            raise DropAutError(
                f"{folder} holds a second copy of the class folders, and is no class itself. Move it elsewhere."
            )
        start = tuple(map(file_hash, paths[:_IMAGES_COMPARED]))
        if len(set(start)) > 1 and (other := first_with.setdefault(start, folder)) != folder:
            raise DropAutError(
                f"{folder} starts with the same images as {other}, and seems a copy. Move one elsewhere."
            )
