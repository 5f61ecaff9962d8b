"""Writes models whose blocks and glue share a box with a number `N` and a tensor `T` in it.

They are source, since lowering reads bytecode, and a helper that opened the box would hide the usual forms.
"""

import re
import textwrap
from typing import NamedTuple

#: How each is made from a tensor, and where it has its number and its tensor.
BOXES = {
    "dict": ("{'n': 1.0, 't': FIRST}", "box['n']", "box['t']"),
    "list": ("[1.0, FIRST]", "box[0]", "box[1]"),
    "object": ("SimpleNamespace(n=1.0, t=FIRST)", "box.n", "box.t"),
    "nested": ("({'n': 1.0}, [FIRST])", "box[0]['n']", "box[1][0]"),
    "deque": ("deque([1.0, FIRST])", "box[0]", "box[1]"),
}
#: The block's further parameters, how it gets the box, its result, and the glue's call.
ROUTES = {
    "argument": (", box", "", "h", "h = block(h, box)"),
    "returned": (", box", "", "h, box", "h, box = block(h, box)"),
    "closure": (", get", "box = get()", "h", "h = block(h, lambda: box)"),
    "global": ("", "box = SHARED.box", "h", "SHARED.box = box; h = block(h)"),
    "own": ("", "box = self.box", "h, box", "h, box = block(h)"),
    "made": ("", "box = BOX", "h, box", "h, box = block(h)"),
}
#: The glue's box for a call, from the one before.
LIVES = {"forward": "box", "call": "BOX", "model": "self.box"}
ANYWHERE = [
    "h = h * (1 + 0.1 * N)",
    "h = h + 0.1 * T",
    "N = N * 0.9",
    "N = self.gain",
    "T = h.detach()",
    "T = T * 0.9",
    "T = 0.5 * T + h.detach().mean(0)",
]
IN_BLOCKS = [
    *ANYWHERE,
    "h = h * 1; h.register_hook(lambda gradient: gradient * N)",
    "h = h * 1; h.register_hook(lambda gradient: gradient + 0.001 * T.detach())",
    "h = Scale.apply(h, box)",
    "h = checkpoint(lambda h: (h * N).tanh(), h, use_reentrant=False)",
    "N = h.abs().mean().item()",
    "h = h / 2 if h.abs().max() > 1000 else h",
]
CONDITIONS = ["", "", "if self.is_late: ", "if not self.is_late: ", "if N < 0.95: "]

_SOURCE = """
from collections import deque
from types import SimpleNamespace
import torch
from torch.utils.checkpoint import checkpoint
from tests.support.plain import WIDTH, Block, Stack

SHARED, loss = SimpleNamespace(box=None), None

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, box):
        ctx.box = box
        return h * N

    @staticmethod
    def backward(ctx, gradient):
        box = ctx.box
        return gradient * N, None

class Layer(Block):
    def forward(self, x{parameters}):
        h = super().forward(x)
        {gets}
{block}
        return {result}

class Around(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Layer()

    def forward(self, x{parameters}):
        return self.layer(x{parameters})

class Net(Stack):
    def run(self, h):
        box = BOX
        for block in self.blocks:
            box = {life}
            {call}
{glue}
        return h * (1 + 0.1 * N) + 0.1 * T

model = Net(block={kind})
OWNERS = [each for each in model.modules() if isinstance(each, Layer | Net)]

def edit(step):
    for each in OWNERS:
        each.is_late, each.gain = step >= 2, 1 - 0.1 * step

for each in OWNERS:
    each.box = BOX
edit(0)
"""


class Recipe(NamedTuple):
    box: str
    route: str
    life: str
    block: list[str]
    glue: list[str]
    #: Whether each block has the code in a child.
    is_nested: bool = False


def source_of(recipe):
    parameters, gets, result, call = ROUTES[recipe.route]
    source = _SOURCE.format(
        parameters=parameters,
        gets=gets,
        result=result,
        call=call,
        life=LIVES[recipe.life],
        kind="Around" if recipe.is_nested else "Layer",
        block=textwrap.indent("\n".join(recipe.block), 8 * " "),
        glue=textwrap.indent("\n".join(recipe.glue), 12 * " "),
    )
    made, number, tensor = BOXES[recipe.box]
    words = {"BOX": made.replace("FIRST", "torch.ones(WIDTH)"), "N": number, "T": tensor}
    return re.sub(r"\b(BOX|N|T)\b", lambda word: words[word[0]], source)
