"""Models cut by hand, as the peers need them: the original modules, with no cache and no dense mask."""

import copy

import torch
from torch import nn
from torch.nn import functional


class AddPositions(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, hidden):
        return hidden + self.table(torch.arange(hidden.shape[1], device=hidden.device))


class GPT2Piece(nn.Module):
    def __init__(self, model, span, first, last):
        super().__init__()
        body = model.transformer
        self.embed = nn.Sequential(body.wte, AddPositions(body.wpe)) if first else nn.Identity()
        self.blocks = nn.ModuleList(body.h[index] for index in span)
        self.head = nn.Sequential(body.ln_f, model.lm_head) if last else nn.Identity()

    def forward(self, hidden):
        hidden = self.embed(hidden)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


class LlamaPiece(nn.Module):
    def __init__(self, model, span, first, last):
        super().__init__()
        body = model.model
        self.tokens = body.embed_tokens if first else nn.Identity()
        self.rotary = body.rotary_emb
        self.blocks = nn.ModuleList(body.layers[index] for index in span)
        self.head = nn.Sequential(body.norm, model.lm_head) if last else nn.Identity()

    def forward(self, hidden):
        hidden = self.tokens(hidden)
        rotation = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        for block in self.blocks:
            hidden = block(hidden, position_embeddings=rotation)
        return self.head(hidden)


class T5Piece(nn.Module):
    """Blocks count through the encoder, then the decoder. Only what later blocks need is passed on.

    The first piece makes both stacks' embeddings and position biases: torch's split backward fails on
    a later piece with weights that none of its inputs reach.
    """

    def __init__(self, model, span, first, last):
        super().__init__()
        self.depth, self.span = len(model.encoder.block), span
        blocks = [*model.encoder.block, *model.decoder.block]
        self.total = len(blocks)
        self.blocks = nn.ModuleList(blocks[index] for index in span)
        self.tokens = model.shared if first else None
        if first:
            self.biases = nn.ModuleList(_take_position_bias(each) for each in (model.encoder, model.decoder))
        if self.depth - 1 in span:
            self.encoder_norm = model.encoder.final_layer_norm
        self.norm, self.head = (model.decoder.final_layer_norm, model.lm_head) if last else (None, None)
        self.scale = model.config.d_model**-0.5

    def forward(self, *live):
        if self.tokens is not None:
            target, source = live
            biases = [each.compute_bias(source.shape[1], source.shape[1]) for each in self.biases]
            live = self.tokens(target), biases[1], self.tokens(source), biases[0]
        decoded, decoder_bias, encoded, encoder_bias = (*live, None, None, None)[:4]
        cross_bias = None
        for index, block in zip(self.span, self.blocks, strict=True):
            if index < self.depth:
                encoded = block(encoded, None, encoder_bias)[0]
            else:
                decoded, _, cross_bias = block(decoded, None, decoder_bias, encoded, None, cross_bias)
            if index == self.depth - 1:
                encoded, encoder_bias = self.encoder_norm(encoded), None
            if index == self.total - 1:
                decoder_bias = encoded = None
        if self.head is not None:
            return self.head(self.norm(decoded) * self.scale)
        live = [each for each in (decoded, decoder_bias, encoded, encoder_bias) if each is not None]
        return tuple(each.clone(memory_format=torch.contiguous_format) for each in live)


def _take_position_bias(stack):
    """Moves the table out of a stack's first attention, into a module that can only `compute_bias`."""
    attention = stack.block[0].layer[0].SelfAttention
    taker = copy.copy(attention)
    taker._modules = {"relative_attention_bias": attention._modules.pop("relative_attention_bias")}
    return taker


PIECES = {"gpt2": GPT2Piece, "llama": LlamaPiece, "t5": T5Piece}


def inputs_of(model, batch):
    if model.config.is_encoder_decoder:
        return model.prepare_decoder_input_ids_from_labels(batch["labels"]), batch["input_ids"]
    return (batch["input_ids"],)


def targets_of(model, batch):
    """The label of each position, shifted beforehand so that the logits need no copy."""
    if model.config.is_encoder_decoder:
        return batch["labels"]
    return functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)


def token_loss(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
