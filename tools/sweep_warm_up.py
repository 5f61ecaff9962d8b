"""Imported once before the sweep's ranks are forked, so that a restart does not pay for first calls."""

import gc

import torch

from tools.sweep_check import STAGES, check

torch.set_num_threads(1)
check("causal/llama", [STAGES])
gc.freeze()
