"""The order in which a model built in memory would have been initialised."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from stagecut.adapter.private import INITIALISER, forget_initialisation
from stagecut.adapter.weights import is_instance, is_pretrained
from stagecut.compiler.graph.nodes import join_path
from stagecut.runtime.weights.meta_model import MetaModel
from stagecut.runtime.weights.source import Initialisation
from stagecut.runtime.weights.steps import InitStep, accepts, method_step, reset_steps


def initialisation(meta_model: MetaModel) -> Initialisation:
    """torch's defaults, then the model's own initialiser over them, then peft's additions."""
    modules: list[tuple[str, Any]] = list(meta_model.root.named_modules())
    for _, module in modules:
        forget_initialisation(module)
    added = {id(each) for _, module in modules for child in _adapters(module) for each in child.modules()}
    steps = [*reset_steps(meta_model.root), *_model_steps(meta_model.root, "", None)]
    return Initialisation(
        [step for step in steps if id(step.module) not in added] + list(_peft_steps(modules)),
        followers={
            join_path(path, name)
            for path, module in modules
            if is_pretrained(module)
            for name in getattr(module, "all_tied_weights_keys", ())
        },
    )


def _model_steps(module: Any, path: str, owner: Any) -> Iterator[InitStep]:
    """Children first, each by the nearest `_init_weights(module)` above it, as transformers does."""
    if hasattr(type(module), INITIALISER) and accepts(getattr(module, INITIALISER), module):
        owner = module
    for name, child in module.named_children():
        yield from _model_steps(child, join_path(path, name), owner)
    if owner is not None:
        yield InitStep(f"{INITIALISER}({path})", module, partial(getattr(owner, INITIALISER), module))
    if owner is not module:
        yield from method_step(path, module, ("init_weights", INITIALISER))


def _is_tuner(module: nn.Module) -> bool:
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _adapters(module: nn.Module) -> list[nn.Module]:
    """What peft added to a layer. A general initialiser would make it differ from the base model."""
    return (
        [child for name, child in module.named_children() if name != "base_layer"]
        if _is_tuner(module)
        else []
    )


def _peft_steps(modules: list[tuple[str, Any]]) -> Iterator[InitStep]:
    configs = {
        name: each for _, module in modules for name, each in vars(module).get("peft_config", {}).items()
    }
    for path, module in modules:
        if is_instance(module, "peft.utils.other", "ModulesToSaveWrapper"):
            yield InitStep(f"{path}.modules_to_save", module, partial(_copy_original, module))
        elif _is_tuner(module) and hasattr(module, "reset_lora_parameters"):
            for name, config in configs.items():
                reset = partial(_reset_lora, module, name, config.init_lora_weights)
                yield InitStep(f"{path}.reset_lora_parameters({name})", module, reset)


def _copy_original(wrapper: Any) -> None:
    for trained in wrapper.modules_to_save.values():
        for target, source in zip(
            trained.state_dict().values(), wrapper.original_module.state_dict().values(), strict=True
        ):
            target.copy_(source)


def _reset_lora(layer: Any, adapter: str, method: bool | str) -> None:
    for halves in (layer.lora_A, layer.lora_B):
        if adapter in halves:
            halves[adapter].reset_parameters()
    layer.reset_lora_parameters(adapter, method)
