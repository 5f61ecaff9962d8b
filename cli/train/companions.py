"""The files that go with a model but are not its config, weights or tokenizer, such as its processor's."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from stagecut import StagecutError
from stagecut.adapter.weights_hub import fetch_present
from stagecut.cli.text_files import read_text
from stagecut.cli.train.options import TrainOptions

_PROCESSOR_TEMPLATE = "chat_template.json"
#: The hub is asked by name, which also works from the cache alone.
_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", _PROCESSOR_TEMPLATE),
)
_LICENCES = ("LICENSE*", "NOTICE*", "USE_POLICY*")


def find_companions(options: TrainOptions, name: str, commit: str | None, is_multimodal: bool) -> list[Path]:
    if commit is not None:
        return fetch_present(name, commit, _PROCESSOR_FILES if is_multimodal else ())
    # A processor may have code of its own. The licence is that of the weights.
    patterns = [
        *_PROCESSOR_FILES,
        *["*.py"] * options.trust_remote_code,
        *_LICENCES * (not options.from_scratch),
    ]
    return sorted(each for pattern in patterns for each in Path(name).glob(pattern) if each.is_file())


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
