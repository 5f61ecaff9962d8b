"""The files that go with a model but are not its config, weights or tokenizer, such as its processor's."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from stagecut import StagecutError
from stagecut.adapter.weights_hub import fetch_present
from stagecut.cli.text_files import read_text

_PROCESSOR_TEMPLATE = "chat_template.json"
#: The hub is asked by name, which also works from the cache alone.
_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", _PROCESSOR_TEMPLATE),
)
_LOCAL_PATTERNS = (*_PROCESSOR_FILES, "*.py", "LICENSE*", "NOTICE*", "USE_POLICY*")


def find_companions(name: str, commit: str | None, is_multimodal: bool) -> list[Path]:
    if commit is None:
        return sorted(
            each for pattern in _LOCAL_PATTERNS for each in Path(name).glob(pattern) if each.is_file()
        )
    return fetch_present(name, commit, _PROCESSOR_FILES if is_multimodal else ())


def processor_template(companions: Iterable[Path]) -> str | None:
    """Some multimodal models have a chat template only in a file that the tokenizer does not read."""
    for file in (each for each in companions if each.name == _PROCESSOR_TEMPLATE):
        try:
            return str(json.loads(read_text(file))["chat_template"])
        except (ValueError, KeyError, TypeError) as error:
            raise StagecutError(f"{file} holds no chat template ({error}). Download it again.") from error
    return None


def copy_companions(companions: Iterable[Path], folder: Path) -> None:
    for file in companions:
        # A processor would prefer that file to the tokenizer's, which has the template that was learnt.
        if file.name != _PROCESSOR_TEMPLATE:
            shutil.copyfile(file, folder / file.name)
