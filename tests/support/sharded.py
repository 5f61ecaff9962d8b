"""A small model, and hand-written passes that divide its heads or its tokens."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from stagecut.compiler import all_gather, all_reduce, replicate, scatter
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment

VOCABULARY, WIDTH, HEADS, HEAD = 11, 6, 4, 2


class Block(nn.Module):
    """One fused weight makes four query heads, then one key head and one value head."""

    def __init__(self, dropout):
        super().__init__()
        self.norm, self.q_norm, self.drop = nn.LayerNorm(WIDTH), nn.RMSNorm(HEAD), nn.Dropout(dropout)
        self.qkv, self.out = nn.Linear(WIDTH, (HEADS + 2) * HEAD), nn.Linear(HEADS * HEAD, WIDTH, bias=False)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (-1, HEAD))
        query, key, value = heads[..., :-2, :], heads[..., -2:-1, :], heads[..., -1:, :]
        mixed = (self.q_norm(query) * key).sum(-1, keepdim=True).sigmoid() * value
        return x + self.drop(self.out(mixed.flatten(-2)))


class Model(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(x).float().flatten(0, 1), tokens.roll(1, 1).flatten())


def model(dropout=0.0, seed=0):
    torch.manual_seed(seed)
    return Model(dropout)


def batch(seed=0, rows=4):
    return {"tokens": torch.randint(VOCABULARY, (rows, 4), generator=torch.Generator().manual_seed(seed))}


def _before(ir, node, collective, *args):
    with ir.graph.inserting_before(node):
        node.update_arg(0, ir.graph.call_function(collective, (node.args[0], *args)))


def _after(ir, node, collective, *args):
    with ir.graph.inserting_after(node):
        result = ir.graph.call_function(collective, (node, *args))
    node.replace_all_uses_with(result, lambda user: user is not result)


def divide_heads(ir, degree=2):
    """Each rank takes some query heads, and all of them the key and the value."""
    axis = ir.add_axis("tensor", degree)
    shares = torch.arange(HEADS * HEAD).view(HEADS, HEAD).tensor_split(degree)
    own = [range(int(each.min()), int(each.max()) + 1) for each in shares]
    fused = [(rows, range(HEADS * HEAD, (HEADS + 2) * HEAD)) for rows in own]
    with ir.opened(Block):
        for node in ir.find("*.qkv"):
            _before(ir, node, replicate, axis)
        for node in ir.find("*.out"):
            _after(ir, node, all_reduce, axis)
        for path in ir.select(Block):
            ir.shard(f"{path}.qkv.weight", axis, 0, fused)
            ir.shard(f"{path}.qkv.bias", axis, 0, fused)
            ir.shard(f"{path}.out.weight", axis, 1, own)
            ir.sum_gradient(f"{path}.q_norm.weight", axis)


def divide_tokens(ir, degree=2):
    axis = ir.add_axis("context", degree)
    (embed,), (head,) = ir.find("embed"), ir.find("head")
    _before(ir, embed, scatter, axis, 1)
    _after(ir, head, all_gather, axis, 1)


def passes(stages=1, tensor=1, context=1):
    dividing = [
        partial(each, degree=n) for each, n in ((divide_heads, tensor), (divide_tokens, context)) if n > 1
    ]
    return [LeafFusion(), BlockGrouping(), *dividing, StageAssignment(stages)]
