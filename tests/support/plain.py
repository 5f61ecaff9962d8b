"""Small models in plain torch."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 8


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.linear, self.dropout = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Dropout(dropout),
        )

    def forward(self, x):
        return x + self.dropout(self.linear(self.norm(x)).tanh())


class Stack(nn.Module):
    """Subclasses change `run`, the glue around the blocks."""

    def __init__(self, depth=4, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, WIDTH)

    def run(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x, y):
        return F.mse_loss(self.head(self.run(self.embed(x))), y)


class Fp32Loss(Stack):
    """For bf16. In torch 2.11, mse_loss has no backward for a bf16 output and an fp32 target."""

    def forward(self, x, y):
        return F.mse_loss(self.head(self.run(self.embed(x))).float(), y)


def rows(count=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(count, WIDTH, generator=generator) for _ in range(2))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(20, WIDTH)
        self.transformer = nn.Transformer(WIDTH, 2, 2, 2, 16, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, 20)

    def forward(self, source, target):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1], device=target.device)
        padding = source == 0
        hidden = self.transformer(
            self.embed(source),
            self.embed(target),
            tgt_mask=causal,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return self.head(hidden)


class DoubleConv(nn.Sequential):
    def __init__(self, before, after):
        super().__init__(
            nn.Conv2d(before, after, 3, padding=1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(inplace=True),
            nn.Conv2d(after, after, 3, padding=1),
        )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.down1, self.down2, self.middle = DoubleConv(1, 2), DoubleConv(2, 4), DoubleConv(4, 4)
        self.up2, self.up1, self.out = DoubleConv(8, 2), DoubleConv(4, 2), nn.Conv2d(2, 1, 1)

    def forward(self, image):
        first = self.down1(image)
        second = self.down2(F.max_pool2d(first, 2))
        x = self.middle(F.max_pool2d(second, 2))
        x = self.up2(torch.cat([F.interpolate(x, scale_factor=2), second], 1))
        return self.out(self.up1(torch.cat([F.interpolate(x, size=first.shape[2:]), first], 1)))


class ListedExperts(nn.Module):
    """The usual hand-written MoE layer: a loop that skips experts with no tokens."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 6), nn.Tanh(), nn.Linear(6, WIDTH)) for _ in range(4)
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(1)
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            (tokens,) = torch.where(chosen[:, 0] == index)
            if len(tokens):
                result.index_add_(0, tokens, weights[tokens] * expert(x[tokens]))
        return result


class MoEBlock(Block):
    def __init__(self):
        super().__init__()
        self.moe = ListedExperts()

    def forward(self, x):
        x = super().forward(x)
        return x + self.moe(x)
