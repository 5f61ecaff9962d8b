"""The models and batches that are timed, and the set-ups that an expert would try for each by hand."""

import itertools
from dataclasses import dataclass

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from bench.settings import ALL_SETUPS, DEVICE, DTYPE, RANKS, sized


@dataclass(frozen=True)
class HandSplit:
    """A torch schedule, and the blocks in each piece. The first also embeds and the last holds the head."""

    schedule: str
    blocks: tuple[int, ...]

    def __str__(self):
        return f"torch {self.schedule} {'|'.join(map(str, self.blocks))}"

    def spans(self):
        return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(self.blocks)])]

    def rank_of(self, piece):
        lap, rank = divmod(piece, RANKS)
        return RANKS - 1 - rank if lap % 2 and self.schedule in ("ZBVZeroBubble", "DualPipeV") else rank


@dataclass(frozen=True)
class Workload:
    """`rows` is per microbatch. `splits` begins with the even 1F1B cut where a row needs that."""

    config: transformers.PretrainedConfig
    rows: int
    length: int
    splits: tuple[HandSplit, ...] = ()
    #: The `experts_implementation`s in which transformers' own expert parallelism is timed.
    experts: tuple[str, ...] = ()
    microbatches: int = sized(toy=4, cpu=8, gpu=max(8, 4 * RANKS))
    replicas: int = 1
    rounds: int = sized(toy=1, cpu=4, gpu=10)

    def model(self, device=DEVICE):
        seq2seq = self.config.is_encoder_decoder
        auto_class = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
        torch.manual_seed(0)
        with torch.device(device):
            return auto_class.from_config(self.config, dtype=DTYPE).train()

    def batch(self, replica=0):
        shape = (self.microbatches * self.rows, self.length)
        tokens = torch.randint(
            self.config.vocab_size, shape, generator=torch.Generator().manual_seed(replica)
        )
        return {"input_ids": tokens.to(DEVICE), "labels": tokens.to(DEVICE, copy=True)}

    @property
    def tokens(self):
        return self.replicas * self.microbatches * self.rows * self.length

    def flops(self):
        """A step's matrix products: 6 per active weight and token, plus attention's scores and sums."""
        model, config = self.model("meta"), self.config
        weights = sum(each.weight.numel() for each in model.modules() if isinstance(each, nn.Linear | Conv1D))
        for experts in (each for each in model.parameters() if each.dim() == 3):
            weights += experts[0].numel() * config.num_experts_per_tok
        attentions = config.num_hidden_layers + 2 * getattr(config, "num_decoder_layers", 0)
        return self.tokens * (6 * weights + 12 * attentions * config.hidden_size * self.length)


def _spread(schedule, blocks, chunks=1, head=0):
    """Equal work per piece, where the head costs as much as `head` blocks."""
    pieces = chunks * RANKS
    last = max(0, round((blocks + head) / pieces - head)) if pieces > 1 else blocks
    rest = [(blocks - last + index) // (pieces - 1) for index in range(pieces - 1)]
    return HandSplit(schedule, (*rest, last))


def _usual_splits(blocks, head):
    splits = [_spread("1F1B", blocks), _spread("1F1B", blocks, head=head)]
    if RANKS > 1:
        splits += [_spread(each, blocks, 2, head) for each in ("Interleaved1F1B", "ZBVZeroBubble")]
    return tuple(dict.fromkeys(splits))


def _fastest(splits):
    """On two CPU ranks the zero-bubble schedule was the fastest of these."""
    return splits if ALL_SETUPS else tuple(each for each in splits if each.schedule == "ZBVZeroBubble")


def gpt2(width, blocks, vocabulary=50257):
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"n_embd": width, "n_layer": blocks, "n_head": max(2, width // 64), "vocab_size": vocabulary}
    # We fuse the default's spelled-out GELU by ourselves. This option gives the peers the same kernel.
    return transformers.GPT2Config(
        **sizes, **dropout, activation_function="gelu_pytorch_tanh", bos_token_id=0, eos_token_id=0
    )


def llama(width, inner, blocks, vocabulary, kind=transformers.LlamaConfig, **others):
    heads = {"num_attention_heads": max(2, width // 64), "num_key_value_heads": max(1, width // 256)}
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks}
    return kind(**sizes, **{**heads, **others}, vocab_size=vocabulary)


def _t5(width, blocks, vocabulary=32128):
    sizes = {"d_model": width, "d_ff": 4 * width, "num_layers": blocks, "num_heads": max(2, width // 64)}
    return transformers.T5Config(**sizes, vocab_size=vocabulary, dropout_rate=0.0, decoder_start_token_id=0)


def _mixtral(*sizes, rows, length):
    config = llama(*sizes, kind=transformers.MixtralConfig, num_local_experts=max(8, RANKS))
    # The third, batched_mm, is for decoding: it copies an expert's weights for every token.
    return Workload(config, rows, length, experts=("grouped_mm", "eager"), microbatches=1, replicas=RANKS)


_GPT2_SPLITS = (HandSplit("1F1B", (6, 6)), HandSplit("ZBVZeroBubble", (2, 5, 5, 0)))
_T5_SPLITS = (
    HandSplit("1F1B", (9, 3)),
    HandSplit("Interleaved1F1B", (5, 3, 4, 0)),
    HandSplit("ZBVZeroBubble", (4, 4, 4, 0)),
)
_TINY_BLOCKS = 2 * max(2, RANKS)

WORKLOADS = {
    "gpt2": sized(
        toy=Workload(gpt2(16, 12, 64), 1, 8, _GPT2_SPLITS),
        cpu=Workload(gpt2(768, 12), 1, 128, _GPT2_SPLITS),
        gpu=Workload(gpt2(1600, 48), 2, 1024, _usual_splits(48, head=3)),
    ),
    "llama": sized(
        toy=Workload(llama(16, 32, 4, 64), 1, 8, _usual_splits(4, head=0)),
        cpu=Workload(llama(512, 1408, 8, 1024), 1, 512, _fastest(_usual_splits(8, head=0))),
        gpu=Workload(llama(2048, 5632, 32, 4096), 1, 2048, _usual_splits(32, head=0)),
    ),
    "t5": sized(
        toy=Workload(_t5(16, 6, 64), 1, 8, _T5_SPLITS),
        cpu=Workload(_t5(512, 6), 1, 128, _fastest(_T5_SPLITS)),
        gpu=Workload(_t5(1024, 24), 4, 512, _usual_splits(48, head=2)),
    ),
    "tiny": Workload(
        llama(32, 64, _TINY_BLOCKS, 64),
        rows=1,
        length=16,
        splits=(_spread("1F1B", _TINY_BLOCKS),),
        rounds=sized(toy=1, cpu=50, gpu=50),
    ),
    "mixtral": sized(
        toy=_mixtral(16, 32, 2, 64, rows=2, length=8),
        cpu=_mixtral(512, 1920, 6, 32000, rows=2, length=256),
        gpu=_mixtral(2048, 5632, 8, 32000, rows=4, length=2048),
    ),
}

#: For tensor and context parallelism, which divide the key heads too.
_KEY_HEADS = {"num_key_value_heads": max(2, RANKS)}
SHORT_ROWS = sized(
    toy=Workload(llama(16, 32, 2, 64, **_KEY_HEADS), 1, 8),
    cpu=Workload(llama(512, 1408, 8, 1024, **_KEY_HEADS), 1, 512, microbatches=4),
    gpu=Workload(llama(4096, 14336, 8, 32000, **_KEY_HEADS), 1, 4096, microbatches=4),
)
LONG_ROWS = sized(
    toy=Workload(llama(16, 32, 2, 64, **_KEY_HEADS), 1, 16, microbatches=1),
    cpu=Workload(llama(512, 1408, 4, 1024, **_KEY_HEADS), 1, 4096, microbatches=1),
    gpu=Workload(llama(2048, 5632, 8, 32000, **_KEY_HEADS), 1, 32768, microbatches=1),
)
