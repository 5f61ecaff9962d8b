"""The calls that bring a tensor's values to the host."""

import torch
from torch import Tensor

GIVE_NUMBERS = frozenset({Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__index__})
#: What a mirrored tensor answers without the device.
READS = GIVE_NUMBERS | {torch.nonzero, Tensor.nonzero, Tensor.cpu}
