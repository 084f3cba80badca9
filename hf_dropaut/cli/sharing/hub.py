"""Talking to the Hub. `advice` is added to any error, to say what is safe and how to retry."""

import fnmatch
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard, ModelCardData, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_dropaut.errors import DropAutError, brief

_LOG_IN = "Log in with `hf auth login`, using a token that may write to the repository."


@dataclass(frozen=True)
class Repository:
    """A model's repository on the Hub, by its full id."""

    name: str
    is_private: bool

    @property
    def url(self) -> str:
        return f"{HfApi().endpoint}/{self.name}"

    def __str__(self) -> str:
        if self.is_private:
            return f"{self.url}, which is private. To share it, make it public in its settings."
        return f"{self.url}, which is public."


@contextmanager
def _explained(repo: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises those of its HTTP library, and wraps some in RuntimeError
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        cause = str(error).rstrip(".") + "."
        if status in (401, 403):
            cause = f"the Hub refused the token ({status}). {_LOG_IN}"
        raise DropAutError(f"Cannot push to {repo}: {cause} {advice}".strip()) from error


def ensure_repo(repo: str, *, private: bool | None, licence: str | None = None, advice: str = "") -> Repository:
    """Create the repository if need be, and find out now whatever would make the upload fail or mislead.

    A new repository is private unless `private` is False. An existing one keeps its setting, so True refuses one
    that is public.
    """
    with _explained(repo, advice):
        if get_token() is None:
            raise DropAutError(f"you are not logged in. {_LOG_IN}")
        if licence:
            _check_licence_is_known(licence)
        api = HfApi()
        is_private = private is not False
        try:
            return Repository(api.create_repo(repo, private=is_private).repo_id, is_private)
        except HfHubHTTPError as error:
            # A member, or a token for one repository, may write to it and yet not be allowed to create one.
            if error.response.status_code not in (401, 403, 409):
                raise
        repo = api.create_repo(repo, private=is_private, exist_ok=True).repo_id
        try:
            api.auth_check(repo, write=True)  # the call above succeeds for any repository that can be read
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 403):
                raise
        existing = Repository(repo, bool(api.model_info(repo).private))
        if private and not existing.is_private:
            raise DropAutError("it exists and is public. Make it private in its settings, or choose another name.")
        if ADAPTER_CONFIG_NAME in api.list_repo_files(repo):
            raise DropAutError(
                "it holds a PEFT adapter, which Transformers would load in place of this model. "
                f"Delete its {ADAPTER_CONFIG_NAME}, or choose another name."
            )
        return existing


def check_dataset_id(dataset_id: str | None) -> None:
    """The Hub refuses a card that names a data set by anything but its id, and with it the whole upload."""
    if dataset_id is None:
        return
    with suppress(HFValidationError):
        validate_repo_id(dataset_id)
        if dataset_id.isascii() and dataset_id == dataset_id.strip():
            return
    raise DropAutError(
        f"--hub_dataset_id {brief(dataset_id, 80)!r} is not an id that the Hub takes. "
        "Give the data set's owner and name alone, such as stanfordnlp/imdb."
    )


def _check_licence_is_known(licence: str) -> None:
    """The Hub refuses a card whose licence is not on its list, and only the Hub has today's list."""
    try:
        ModelCard(f"---\n{ModelCardData(license=licence).to_yaml()}\n---\n").validate()
    except ValueError:
        raise DropAutError(
            f"the Hub does not know --license {licence}. Use one of its ids, such as apache-2.0, mit or other."
        ) from None


def upload(folder: Path, repo: str, *, advice: str, outdated: Sequence[str] = ()) -> None:
    """Upload in one commit, so that a failure leaves the repository as it was.

    Files that match the globs `outdated` describe an earlier model, and are deleted unless they are replaced.
    """
    with _explained(repo, advice):
        api = HfApi()
        files = sorted(filter(Path.is_file, folder.rglob("*")))
        additions = [CommitOperationAdd(path.relative_to(folder).as_posix(), path) for path in files]
        present = api.list_repo_files(repo)
        stale = {name for glob in outdated for name in fnmatch.filter(present, glob)}
        deletions = map(CommitOperationDelete, sorted(stale - {addition.path_in_repo for addition in additions}))
        api.create_commit(repo, [*additions, *deletions], commit_message="Upload with hf_dropaut")
