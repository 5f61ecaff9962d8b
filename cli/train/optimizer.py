"""The optimizer and its learning rate at each step."""

import math

import torch

from stagecut import Muon, Pipeline
from stagecut.cli.train.options import TrainOptions


def build_optimizer(pipe: Pipeline, options: TrainOptions) -> torch.optim.Optimizer:
    rate, decay = options.peak_rate(), options.weight_decay
    if options.optimizer == "muon":
        # Scaled like AdamW's updates, so that one rate serves both rules.
        return Muon(pipe, rate, weight_decay=decay, vector_weight_decay=0.0, adjust_lr_fn="match_rms_adamw")
    infos = pipe.parameter_info()
    matrices: list[torch.Tensor] = []
    vectors: list[torch.Tensor] = []
    for name, parameter in pipe.named_parameters():
        if parameter.requires_grad:
            info = infos[name]
            is_vector = info.role == "vector" or len(info.shape) - info.stacked < 2
            (vectors if is_vector else matrices).append(parameter)
    unsharded = all(type(each) is torch.nn.Parameter for each in matrices + vectors)
    groups = [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": 0.0}]
    # Any other kernel takes several times as long on the host.
    offloaded = pipe.plan.to_dict()["offload_optimizer"]
    return torch.optim.AdamW(groups, lr=rate, fused=unsharded or offloaded or None)


def learning_rate(options: TrainOptions, step: int, steps: int) -> float:
    """Steps count from 1. The rate reaches zero just outside the first and the last, so both learn."""
    warmup = steps // 20 if options.warmup is None else options.warmup
    if step <= warmup:
        return options.peak_rate() * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return options.peak_rate() * factors[options.decay]
