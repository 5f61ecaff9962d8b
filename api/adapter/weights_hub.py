"""Turns `weights=` into a local path, fetching a hub model's safetensors if it names one."""

import os
import re
from pathlib import Path

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.weights.files import INDEX_FILE, PICKLE_FIX, SINGLE_FILE, indexed_files

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(weights: str | os.PathLike[str]) -> Path:
    path = Path(weights).expanduser()
    is_name = isinstance(weights, str) and _HUB_NAME.fullmatch(weights) and path.suffix != ".safetensors"
    return _fetch(str(weights)) if is_name and not path.exists() else path


def _fetch(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError as error:
        raise StagecutError(
            f"weights={name!r} is not a path here, and a hub name needs huggingface_hub. "
            "Correct the path, or `pip install 'stagecut[transformers]'`."
        ) from error

    def optional(file: str, revision: str | None) -> Path | None:
        try:
            return Path(hf_hub_download(name, file, revision=revision))
        except EntryNotFoundError:
            return None

    try:
        config = optional("config.json", None)
        # The snapshot's folder is named for its commit: all files then come from the same one.
        revision = config.parent.name if config else None
        if single := optional(SINGLE_FILE, revision):
            return single.parent
        if index := optional(INDEX_FILE, revision):
            for file in indexed_files(index):
                hf_hub_download(name, file, revision=index.parent.name)
            return index.parent
    except StagecutError:
        raise
    except Exception as error:
        raise StagecutError(
            f"weights={name!r} is not a path here, and fetching it from the hub failed: {error}. "
            "Check the name and your login, or give a local folder."
        ) from error
    if config is None:
        raise StagecutError(
            f"weights={name!r} is not a path here, nor a model on the hub or in its cache. "
            "Check the name and the connection, or give a local folder."
        )
    raise StagecutError(f"No {SINGLE_FILE} or {INDEX_FILE} was found for {name}. {PICKLE_FIX}")
