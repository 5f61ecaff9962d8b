"""Finds a hub model's commit, and turns `weights=` into a local path by fetching its safetensors."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.weights.files import INDEX_FILE, PICKLE_FIX, SINGLE_FILE, indexed_files

#: Of a model or a data set.
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CONFIG_FILE = "config.json"


def is_hub_name(name: object) -> bool:
    """A path that exists wins over a model of the same name."""
    if not (isinstance(name, str) and HUB_NAME.fullmatch(name)):
        return False
    return not name.endswith((".safetensors", ".json")) and not os.path.exists(name)


def resolve_commit(name: str, revision: str | None) -> str:
    """The commit that a branch or tag is at. Without a connection, the one that the cache last saw."""
    if revision is not None and not (isinstance(revision, str) and revision):
        raise StagecutError(f"The revision {revision!r} is not valid. Name a branch, a tag or a commit.")
    with _failures_explained(name, revision):
        found = _first_file(name, revision, (_CONFIG_FILE, SINGLE_FILE, INDEX_FILE))
    if found is None:
        raise StagecutError(
            f"{name} on the hub has no {_CONFIG_FILE}, {SINGLE_FILE} or {INDEX_FILE}. Check the name."
        )
    return found.parent.name  # The cache has a folder for each commit.


def locate(weights: str | os.PathLike[str], commit: str | None = None) -> Path:
    if not is_hub_name(weights):
        return Path(weights).expanduser()
    name = str(weights)
    commit = commit or resolve_commit(name, None)
    with _failures_explained(name, commit):
        from huggingface_hub import hf_hub_download

        _first_file(name, commit, (_CONFIG_FILE,))  # It tells whether the weights are quantised.
        found = _first_file(name, commit, (SINGLE_FILE, INDEX_FILE))
        if found is None:
            raise StagecutError(f"No {SINGLE_FILE} or {INDEX_FILE} was found for {name}. {PICKLE_FIX}")
        for file in indexed_files(found) if found.name == INDEX_FILE else ():
            hf_hub_download(name, file, revision=commit)
    return found.parent


def fetch_present(name: str, commit: str, files: tuple[str, ...]) -> list[Path]:
    """Those of the files that the model has."""
    with _failures_explained(name, commit):
        return [found for file in files if (found := _first_file(name, commit, (file,)))]


def _first_file(name: str, revision: str | None, files: tuple[str, ...]) -> Path | None:
    """Fetches the first of the files that the model has. None only if the hub has said that it has none."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    unanswered = None
    for file in files:
        try:
            return Path(hf_hub_download(name, file, revision=revision, local_files_only=bool(unanswered)))
        except RemoteEntryNotFoundError:
            continue
        except LocalEntryNotFoundError as error:
            # The client has waited and tried again, so the other files are only looked for in the cache.
            # The cache has a marker for a file that the hub is known to lack.
            if isinstance(try_to_load_from_cache(name, file, revision=revision), str | None):
                unanswered = unanswered or error
    if unanswered:
        raise unanswered
    return None


@contextlib.contextmanager
def _failures_explained(name: str, revision: str | None) -> Iterator[None]:
    start = f"{name} is not a path here, and"
    try:
        from huggingface_hub import errors
    except ImportError as error:
        raise StagecutError(
            f"{start} a hub name needs huggingface_hub. Correct the path, or "
            "`pip install 'stagecut[transformers]'`."
        ) from error
    try:
        yield
    except StagecutError:
        raise
    except errors.RevisionNotFoundError as error:
        raise StagecutError(
            f"{name} has no revision {revision!r} on the hub. Name one of its branches, tags or commits."
        ) from error
    except Exception as error:
        is_unanswered = isinstance(error, errors.LocalEntryNotFoundError)
        cause = (error.__cause__ or error) if is_unanswered else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = f"{type(cause).__name__}: {' '.join(str(cause).split()).rstrip('.')}"
        if status in (401, 403, 404):
            raise StagecutError(
                f"{start} the hub has no such model or does not let you read it ({reason}). Check the name "
                "and your login, or give a local folder."
            ) from error
        if is_unanswered or status:
            raise StagecutError(
                f"{start} the hub could not be reached ({reason}). Its files are not all in the cache. Check "
                "the connection, HF_ENDPOINT and HF_HUB_OFFLINE, or give a local folder."
            ) from error
        raise StagecutError(
            f"{start} fetching it from the hub failed ({reason}). Try again, or give a local folder."
        ) from error
