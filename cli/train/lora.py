"""Adds a LoRA adapter to the model."""

import warnings
from typing import Any

from torch import nn

from stagecut import StagecutError
from stagecut.cli.train.options import TrainOptions


def with_lora(model: Any, task: str, options: TrainOptions) -> Any:
    import peft

    modules, parameters = (
        _named_targets(model, options) if options.lora_targets else (_linear_layers(model), [])
    )
    rank = options.lora_rank or 0
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM" if task == "seq2seq" else "CAUSAL_LM",
        r=rank,
        lora_alpha=options.lora_alpha or 2 * rank,
        lora_dropout=options.lora_dropout or 0.0,
        target_modules=modules,
        target_parameters=parameters or None,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            return peft.get_peft_model(model, config, low_cpu_mem_usage=True)
    except (ValueError, TypeError) as error:
        raise StagecutError(f"peft cannot adapt this model: {error} Name other --lora-targets.") from error


def _named_targets(model: Any, options: TrainOptions) -> tuple[list[str], list[str]]:
    """The modules, and the weights that hold all of a layer's experts and so have no module of their own."""

    def matches(target: str, paths: list[str]) -> bool:
        return any(f".{path}".endswith(f".{target}") for path in paths)

    paths = [path for path, _ in model.named_modules()]
    fused = [
        path for path, each in model.named_parameters() if each.ndim == 3 and not path.endswith(".weight")
    ]
    for target in options.lora_targets:
        if not matches(target, paths + fused):
            weighted = [
                path for path, each in model.named_modules() if getattr(each, "weight", None) is not None
            ]
            names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in weighted + fused))
            raise StagecutError(f"--lora-targets {target} matches no module. The model has: {names}.")
    modules = [each for each in options.lora_targets if matches(each, paths)]
    return modules, [each for each in options.lora_targets if matches(each, fused)]


def _linear_layers(model: Any) -> list[str]:
    """All that peft takes, but the head. Its "all-linear" would also take fused experts."""
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    names = {
        path: path.rpartition(".")[2]
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }
    refused = {name for name in set(names.values()) if _is_refused(name, model.config)}
    return [path for path, name in names.items() if name not in refused]


def _is_refused(name: str, config: Any) -> bool:
    """peft knows the layers whose weight a model's kernel reads directly, going around any adapter."""
    import peft

    holder: Any = nn.Module()
    holder.config = config
    holder.add_module("layer", nn.Module())
    holder.layer.add_module(name, nn.Linear(1, 1, device="meta"))
    try:
        with warnings.catch_warnings(action="ignore"):
            peft.inject_adapter_in_model(
                peft.LoraConfig(target_modules=[f"layer.{name}"]), holder, low_cpu_mem_usage=True
            )
    except ValueError as error:
        return "incompatible" in str(error)
    return False
