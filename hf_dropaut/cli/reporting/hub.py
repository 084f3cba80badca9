"""Talking to the Hub. `advice` is added to any error, to say what is safe and how to retry."""

import fnmatch
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from hf_dropaut.errors import DropAutError

_LOG_IN = "Log in with `hf auth login`, using a token that may write to the repository."


@contextmanager
def _explained(repo: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises those of its HTTP library, and wraps some in RuntimeError
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        cause = (
            f"the Hub refused the token ({status}). {_LOG_IN}" if status in (401, 403) else str(error).rstrip(".") + "."
        )
        raise DropAutError(f"Cannot push to {repo}: {cause} {advice}".strip()) from error


def ensure_repo(repo: str, *, private: bool, advice: str = "") -> str:
    """Create the repository if need be, which also proves the login. Returns its full id."""
    with _explained(repo, advice):
        if get_token() is None:
            raise DropAutError(f"you are not logged in. {_LOG_IN}")
        api = HfApi()
        try:
            return api.create_repo(repo, private=private or None).repo_id
        except HfHubHTTPError as error:
            if error.response.status_code not in (403, 409):  # a member may write to a repository but not create one
                raise
        repo = api.create_repo(repo, exist_ok=True).repo_id
        try:
            api.auth_check(repo, write=True)  # the call above succeeds for any repository that can be read
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 403):
                raise
        if private and not api.model_info(repo).private:
            raise DropAutError("it exists and is public. Make it private in its settings, or choose another name.")
        return repo


def upload(folder: Path, repo: str, *, advice: str, outdated: Sequence[str] = ()) -> str:
    """Upload in one commit, so that a failure leaves the repository as it was. Returns its address.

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
        return f"{api.endpoint}/{repo}"
