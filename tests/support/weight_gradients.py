from torch import nn
from transformers.pytorch_utils import Conv1D

from stagecut.compiler.model.overrides import set_forward
from stagecut.runtime.backward.weight_gradients import WeightGradients


def take_over(model):
    """Splits the backward of every layer, however small."""
    grads = WeightGradients((Conv1D,))
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding | Conv1D):
            set_forward(module, grads.forward_of(module, module.forward))
    return grads
