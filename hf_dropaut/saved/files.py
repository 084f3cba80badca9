"""Reading the files of a model that is named by its folder or by its Hub id."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import file_exists, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from ..errors import DropAutError, brief

# The options of `from_pretrained` that say where the files are.
LOCATION_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "force_download")


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn Transformers' many loading errors into one line."""
    if not Path(name).exists() and (Path(name).is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise DropAutError(f"{name}: no such folder. Give a model's folder or its Hub id.")
    try:
        yield
    except DropAutError:
        raise
    except Exception as error:
        raise DropAutError(f"{name} cannot be loaded: {brief(error, 400)}") from error


def fetch(name: str, filename: str, *, if_unknown: str | None = None, **location: Any) -> Path | None:
    """Return the local path of one of the model's files, or None if it has no such file.

    Where the Hub is out of reach and the cache has no answer, the file counts as absent, or the error is `if_unknown`.
    """
    inside = PurePosixPath(location.get("subfolder") or "", filename)
    if Path(name).is_dir():
        path = Path(name, inside)
        return path if path.is_file() else None
    if not location.get("local_files_only"):
        try:  # one request, where a download would retry for half a minute before it looked in the cache
            file_exists(name, str(inside), revision=location.get("revision"), token=location.get("token"))
        except Exception:
            location["local_files_only"] = True
    with loading(name):
        try:
            return Path(hf_hub_download(name, filename, **location))
        except LocalEntryNotFoundError:
            cached = try_to_load_from_cache(name, str(inside), location.get("cache_dir"), location.get("revision"))
            if if_unknown and cached is None:
                raise DropAutError(if_unknown) from None
            return None
        except EntryNotFoundError:
            return None
