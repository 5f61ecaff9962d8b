"""Finds out whether routed experts can run on a part of the tokens."""

import contextlib
import math

import torch
from torch import fx

from stagecut.compiler import IR
from stagecut.passes.division.narrow_experts import NarrowExperts, forms, probing
from stagecut.passes.division.steps import shape

#: A copy that is given more tokens than this is thin.
_TOKENS = 256


def mixes_tokens(ir: IR, node: fx.Node) -> bool:
    """False only if a narrow copy shows that each token's result is its own, with no capacity limit."""
    rows = math.prod(shape(node)[:-1])
    with probing():
        for form in forms(ir, node):
            # The model's code raises whatever it likes for weights of the wrong shapes.
            with contextlib.suppress(Exception):
                narrow = NarrowExperts(ir, node, form, thin=rows > _TOKENS)
                # As many tokens as the real call has all choose the same experts, so that those fill up.
                module, inputs = narrow.module(narrow.weights), narrow.inputs(rows)
                whole = narrow.call(module, inputs)
                if not torch.allclose(whole, narrow.call(module, inputs)):
                    whole = narrow.call(module.eval(), inputs)  # It has dropout.
                whole = whole[..., rows // 2 :, :]
                last = narrow.call(module, {at: each[..., rows // 2 :, :] for at, each in inputs.items()})
                return bool((last - whole).abs().max() > 1e-4 * whole.abs().max())
    return True
