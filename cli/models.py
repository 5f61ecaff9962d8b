"""From what the user typed as MODEL to a model, without downloading weights."""

import argparse
import contextlib
import importlib
import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stagecut import StagecutError
from stagecut.adapter.private import model_class, model_class_names
from stagecut.adapter.weights_hub import is_hub_name, resolve_commit
from stagecut.cli.attention import IMPLEMENTATIONS
from stagecut.cli.config_file import nearest
from stagecut.cli.text_files import read_text

#: Each task's class in transformers, in the order in which a config that names no head tries them.
TASKS = {
    "seq2seq": "AutoModelForSeq2SeqLM",
    "speech-seq2seq": "AutoModelForSpeechSeq2Seq",
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
    "image-text": "AutoModelForImageTextToText",
    "image-classification": "AutoModelForImageClassification",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
}
#: Those of `train`. A multimodal model keeps its head, since a text-only one would be exported alone.
TRAINED_TASKS = ("causal", "seq2seq", "image-text")
_IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")
_FORMS = "Give a hub name, a folder with a config.json, a config.json, or module:factory."


def add_model_arguments(parser: argparse.ArgumentParser, forms: str) -> None:
    """Adds MODEL, and the options that say which version of it to build and how."""
    parser.add_argument("model", metavar="MODEL", help=forms)
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run Python code that comes with the model"
    )
    parser.add_argument(
        "--revision", metavar="NAME", help="a hub model's branch, tag or commit (default: main)"
    )
    parser.add_argument("--attention", choices=IMPLEMENTATIONS, help="default: sdpa if the model has it")


def commit_of(spec: str, revision: str | None) -> str | None:
    """The commit that all of a hub model's files are taken from. None for any other model."""
    if is_hub_name(spec):
        return resolve_commit(spec, revision)
    if revision is not None:
        raise StagecutError(f"--revision is for a model on the hub, and {spec} is not one. Drop it.")
    return None


def is_factory(spec: str) -> bool:
    return bool(_IMPORT_PATH.fullmatch(spec)) and not os.path.exists(spec)


def import_object(path: str, folder: str | None = None) -> Any:
    """What `module:name` names. The working folder is searched too, as `python -m` would, then `folder`."""
    if not _IMPORT_PATH.fullmatch(path) or path.startswith("."):
        raise StagecutError(f"{path!r} is not an import path. Write it as module:name, without '.py'.")
    sys.path += [each for each in (os.getcwd(), folder) if each and each not in sys.path]
    module_name, _, name = path.partition(":")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise StagecutError(
            f"Importing {module_name} for {path} raised {type(error).__name__}: {error}. It must be "
            "installed, or be a file in the working folder, named without '.py'."
        ) from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise StagecutError(
            f"{module_name} has no {name!r}. The nearest is {nearest(name, dir(module))!r}."
        ) from error


def call_imported(path: str) -> Any:
    function = import_object(path)
    if isinstance(function, nn.Module) or not callable(function):
        raise StagecutError(
            f"{path} is a {type(function).__name__}. Name a function that takes no arguments."
        )
    try:
        return function()
    except StagecutError:
        raise
    except Exception as error:
        raise StagecutError(f"{path}() raised {type(error).__name__}: {error}") from error


def load_config(spec: str, trust_remote_code: bool = False, commit: str | None = None) -> Any:
    """The transformers config of a hub name, a folder or a JSON file."""
    path = Path(spec).expanduser()
    file = path / "config.json" if path.is_dir() else path
    is_local = os.path.exists(file)
    if not is_local and os.path.exists(path / "adapter_config.json"):
        raise StagecutError(
            f"{spec} holds an adapter, not a whole model. Name its base model, or merge the two with peft's "
            "merge_and_unload() and save that."
        )
    if not is_local and not is_hub_name(spec):
        raise StagecutError(f"{file} does not exist. {_FORMS}")
    import transformers

    try:
        values = (
            json.loads(read_text(file))
            if is_local
            else transformers.PreTrainedConfig.get_config_dict(spec, revision=commit)[0]
        )
        if not isinstance(values, dict) or "model_type" not in values:
            raise StagecutError(f"{spec} has no model_type, so it is not a transformers config. {_FORMS}")
        kind, has_code = values["model_type"], "auto_map" in values
        if kind not in transformers.CONFIG_MAPPING and not (has_code and trust_remote_code):
            fix = (
                "It comes with code of its own: read that, then pass --trust-remote-code."
                if has_code
                else f"The nearest is {nearest(str(kind), transformers.CONFIG_MAPPING.keys())!r}; a newer "
                "transformers may have it."
            )
            raise StagecutError(f"transformers does not know {spec}'s model_type {kind!r}. {fix}")
        if not is_local or (has_code and trust_remote_code):
            source = str(path) if is_local else spec
            return transformers.AutoConfig.from_pretrained(
                source, revision=commit, trust_remote_code=trust_remote_code
            )
        # transformers itself reads only UTF-8 without a byte-order mark.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(values))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = str(file.parent)
        return config
    except StagecutError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        where = (
            f"{file} is not a valid config" if is_local else f"{spec} is not a path here, and the hub failed"
        )
        raise StagecutError(f"{where}: {cause}. {_FORMS}") from error


def build_model(
    spec: str,
    *,
    task: str | None = None,
    trust_remote_code: bool = False,
    config: Any = None,
    device: str = "meta",
    dtype: torch.dtype = torch.float32,
    attention: str | None = None,
    commit: str | None = None,
) -> nn.Module:
    """A model in train mode. On the meta device, fill it with `Pipeline(weights=)` or `seed=`.

    `task` is a key of TASKS, and by default the head that the config names. `config` replaces the spec's own.
    A factory chooses its own dtype.
    """
    if is_factory(spec):
        if task is not None:
            raise StagecutError(f"--task chooses a config's head, but {spec} builds its own model. Drop it.")
        if attention is not None:
            raise StagecutError(
                f"--attention is for a config, but {spec} builds its own model. Set it there."
            )
        with torch.device(device):
            model = call_imported(spec)
        if not isinstance(model, nn.Module):
            raise StagecutError(f"{spec}() returned a {type(model).__name__}. Return a torch.nn.Module.")
        return model.train()
    import transformers

    config = load_config(spec, trust_remote_code, commit) if config is None else config
    auto_class = getattr(transformers, TASKS[task or task_of(config)])
    options: dict[str, Any] = {"attn_implementation": attention} if attention else {}
    if commit and trust_remote_code and _fetches_own_code(auto_class, config):
        options["code_revision"] = commit
    try:
        with torch.device(device), _fp32_unremarked():
            model = auto_class.from_config(
                config, dtype=dtype, trust_remote_code=trust_remote_code, **options
            )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StagecutError(
            f"{auto_class.__name__} cannot build {spec}: {type(error).__name__}: {cause}. "
            f"Check the config's values and the task{', or choose another --attention' if attention else ''}."
        ) from error
    return model.train()


def _fetches_own_code(auto_class: Any, config: Any) -> bool:
    """Whether transformers will take the class from the model's repository. It does so once in a process."""
    named = (getattr(config, "auto_map", None) or {}).get(auto_class.__name__, "")
    known = model_class(auto_class, config)
    return bool(named) and "--" not in named and (not known or known.__module__.startswith("transformers."))


@contextlib.contextmanager
def _fp32_unremarked() -> Iterator[None]:
    """transformers warns that flash attention needs 16 bits, which `precision` will supply."""
    logger = logging.getLogger("transformers.modeling_utils")

    def keeps(record: logging.LogRecord) -> bool:
        return "only supports torch.float16 and torch.bfloat16" not in str(record.msg)

    logger.addFilter(keeps)
    try:
        yield
    finally:
        logger.removeFilter(keeps)


def task_of(config: Any) -> str:
    """The task of the class that the config names, or else the first one that its model type has."""
    import transformers

    named, possible = getattr(config, "architectures", None) or (), []
    for task, auto_name in TASKS.items():
        class_names = model_class_names(getattr(transformers, auto_name), config.model_type)
        if remote := (getattr(config, "auto_map", None) or {}).get(auto_name):
            class_names.add(str(remote).rpartition(".")[2])
        if class_names.intersection(named):
            return task
        possible += [task] * bool(class_names)
    if not possible:
        raise StagecutError(
            f"transformers has no head for {config.model_type!r} among these tasks: {', '.join(TASKS)}. "
            "Build the model in a function, and give it as module:factory."
        )
    return possible[0]
