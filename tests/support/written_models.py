"""Writes the source of a model in which a few statements share one piece of state.

Lowering reads bytecode, so the statements stand in the functions themselves, and not in helpers.
"""

import textwrap
from typing import NamedTuple

from tests.support.research import Case

#: For each kind of state: its first value, and what a statement may do with it (`C`) and a tensor (`h`).
KINDS = {
    "number": ("0.5", [
        "h = h * (1 + 0.1 * C)", "h = h.tanh() if C > 0.6 else h", "C = 0.9 - 0.5 * C", "C += 0.1", "C = 0.3",
        "C = h.detach().tanh().mean().item()", "C = 0.5 * C + h.detach().tanh().mean().item()",
    ]),
    "tensor": ("torch.full((8,), 0.5)", [
        "h = h + 0.3 * C", "h = h * C.clone()", "h = h * C.tanh()", "h = h * (1 + 0.1 * float(C[0]))",
        "C.lerp_(h.detach().tanh().mean(0), 0.5)", "C.mul_(0.8)", "C.data.add_(0.1)", "C[:4] = 0.2",
        "C = 0.5 * C + h.detach().tanh().mean(0)", "C = h.detach().tanh().mean(0)", "C = C * 0.8",
        "C = torch.full((8,), 0.3)", "C.data = h.detach().tanh().mean(0)",
    ]),
    "array": ("np.full(8, 0.5, np.float32)", [
        "h = h + torch.tensor(C)", "h = h * (1 + 0.1 * float(C.sum()))", "C *= 0.8", "C[0] += 0.1",
        "C = C * 0.8", "C[:] = h.detach().tanh().mean(0).numpy()",
    ]),
    "list": ("[0.5]", [
        "h = h * (1 + 0.02 * len(C))", "h = h + 0.3 * C[-1]", "h = h + 0.3 * sum(C) / len(C)",
        "C.append(0.1 * len(C))", "C.append(h.detach().tanh().mean())", "del C[1:]", "C = [0.2]",
        "C.append(h.detach().tanh().mean().item())", "C[0] = 0.9 - 0.5 * C[0]",
    ]),
    "generator": ("torch.Generator().manual_seed(0)", [
        "h = h + 0.3 * torch.rand(8, generator=C)", "h = h * (1 + torch.rand((), generator=C).item() / 4)",
        "C.manual_seed(5)",
    ]),
}  # fmt: skip
HOMES = ("model.state", "model.buffer", "model.blocks[1].state", "world.state", "table['state']", "STATE")
PLACES = (
    *(f"glue {each}" for each in range(5)), *(f"block {each}" for each in range(4)), "blocks", "small 1",
    "small 3", "hook 0", "hook 3", "loss", "gradient 0", "gradient 4", "function 1", "function 3", "loop",
)  # fmt: skip
CONDITIONS = ("True", "True", "tick(N) % 2", "tick(N) > 3", "world.late", "h.detach().sum() > 0")


class Statement(NamedTuple):
    place: str
    condition: str
    action: int


_SOURCE = """
import types
import numpy as np
import torch
from torch import nn
from tests.support.plain import Block, Stack

def tick(counter):
    counter[0] += 1
    return counter[0]

{parts}

class Net(Stack):
    def forward(self, x, y):
        global STATE
        h = self.embed(x)
{glue}
        return self.head(h)

def loss(h, microbatch):
    global STATE
{loss}
    return (h - microbatch[1]).square().mean()

def edit(step):
    global STATE
    world.late, h = step > 1, torch.full((2, 8), 0.1 * step)
{loop}

N0, N1, N2, N3 = [0], [0], [0], [0]
world, table, STATE = types.SimpleNamespace(late=False), {{}}, None
model = Net()
{setup}
"""
_FUNCTION = """
class Function{0}(torch.autograd.Function):
 forward = staticmethod(lambda ctx, h: h * 1)
 @staticmethod
 def backward(ctx, h):"""
#: For each place outside the glue: the head of its function, what installs it, and what calls it.
_PARTS = {
    "block": (
        "class Block{0}(Block):\n def forward(self, h):\n  h = super().forward(h)",
        "model.blocks[{0}] = Block{0}()",
        "",
    ),
    "small": (
        "class Small{0}(nn.Module):\n def forward(self, h):",
        "model.small{0} = Small{0}()",
        "h = self.small{0}(h)",
    ),
    "hook": ("def hook{0}(module, arguments, h):", "model.blocks[{0}].register_forward_hook(hook{0})", ""),
    "gradient": ("def gradient{0}(h):", "", "h.register_hook(gradient{0})"),
    "function": (_FUNCTION, "", "h = Function{0}.apply(h)"),
}


def source_of(kind, home, statements):
    first, actions = KINDS[kind]

    def code(depth, *places):
        lines = [
            f"if {each.condition.replace('N', f'N{number}')}: {actions[each.action % len(actions)]}"
            for number, each in enumerate(statements)
            if each.place in places
        ]
        return textwrap.indent("\n".join(lines).replace("if True: ", "").replace("C", home), " " * depth)

    parts, setup, glue = [], [], []
    for number in range(5):
        for name, (head, installs, calls) in _PARTS.items():
            if body := code(2, f"{name} {number}", "blocks" if name == "block" and number < 4 else ""):
                parts.append(f"{head.format(number)}\n  global STATE\n{body}\n  return h")
                setup.append(installs.format(number))
                glue.append(" " * 8 + calls.format(number))
        glue += [code(8, f"glue {number}"), f"        h = self.blocks[{number}](h)" * (number < 4)]
    is_buffer = home == "model.buffer" and kind == "tensor"
    setup.append(f"model.register_buffer('buffer', {first})" if is_buffer else f"{home} = {first}")
    texts = {"parts": parts, "glue": filter(str.strip, glue), "setup": setup}
    texts = {name: "\n".join(lines) for name, lines in texts.items()}
    return _SOURCE.format(**texts, loss=code(4, "loss"), loop=code(4, "loop"))


def case_of(source):
    space = {"__name__": "written_model"}
    exec(compile(source, "<written model>", "exec"), space)
    return Case(space["model"], loss=space["loss"], edit=space["edit"], lowerings=24)
