"""Imported once before ranks are forked, so that none of them pays for lazy imports and first calls."""

import gc

import hypothesis.strategies  # noqa: F401
import pytest  # noqa: F401
import torch

import stagecut as sc
from tests.support.models import DENSE, MOE, batch_for, tiny

torch.set_num_threads(1)
for name in DENSE + MOE:
    model = tiny(name)
sc.compile(tiny("llama"), example=batch_for("llama"))
torch.optim.AdamW(model.parameters())
gc.freeze()
