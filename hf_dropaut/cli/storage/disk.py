"""Two things that can stop a command from writing: another command in the same folder, and a full disk."""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hf_dropaut.errors import DropAutError

LOCK_FILE = ".hf_dropaut.lock"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_ROOM_CODES = (39, 112) if sys.platform == "win32" else _NO_ROOM  # as the system itself numbers them
# Safetensors and Tokenizers give the system's words and number in their message. PyTorch's writer gives no cause.
_NO_ROOM_MESSAGE = re.compile(
    rf"\(os error ({'|'.join(map(str, _NO_ROOM_CODES))})\)|not enough space on the disk"
    r"|PytorchStreamWriter failed writing|unexpected pos \d+|iostream error"
)


def check_is_folder(folder: Path) -> None:
    """Refuse a path that is not a folder and cannot become one."""
    nearest = next((path for path in (folder, *folder.parents) if path.exists()), folder)
    if not nearest.is_dir():
        raise DropAutError(f"{nearest} is a file. Choose a folder for the output.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep our other commands from writing into `folder`. The system lifts the lock of a process that dies.

    A folder that is made for this and stays empty is removed again.
    """
    check_is_folder(folder)
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise DropAutError(
            f"{folder} is in use by a run that is still going. Wait for it, stop it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # while it is held, so that nobody else's lock is removed
            (folder / LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):
            for path in new_folders:
                path.rmdir()


def is_disk_full(error: BaseException | None) -> bool:
    """Whether a write that found no room lies behind this error, whichever library reported it."""
    if error is None or isinstance(error, DropAutError):
        return False
    if (isinstance(error, OSError) and error.errno in _NO_ROOM) or _NO_ROOM_MESSAGE.search(str(error)):
        return True
    return is_disk_full(error.__cause__ or error.__context__)


@contextmanager
def needing_room(place: Path | str, advice: str = "Free some space, and run the same command again.") -> Iterator[None]:
    """Report a full disk in one line."""
    try:
        yield
    except Exception as error:
        if not is_disk_full(error):
            raise
        raise DropAutError(f"There is no disk space left for {place}. Nothing was lost. {advice}") from error
