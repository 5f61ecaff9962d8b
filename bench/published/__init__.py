"""The published runs, and what the cost model predicts for each one's layout."""

import csv
import functools
import itertools
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch.nn import functional

import stagecut as sc
from stagecut import passes
from stagecut.compiler import Estimator, Partition
from stagecut.compiler.schedules import piece_stages_for

#: The one source that a constant was fitted to.
FITTED = "Narayanan"


@dataclass(frozen=True)
class Run:
    source: str
    model: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    gpu: str
    gpus: int
    tensor: int
    sequence: int
    context: int
    stages: int
    chunks: int
    zero: int
    rows: int
    global_batch: int
    length: int
    attention: str
    recompute: str
    compiled: int
    seconds: float
    gib: float

    def cluster(self, gpus):
        if self.gpu == "H100-96GB":
            return sc.Cluster("H100-80GB", gpus // 8, memory=96e9, memory_bandwidth=2.4e12)
        return sc.Cluster(self.gpu, gpus // 8)


def published_runs():
    with Path(__file__).with_name("runs.csv").open(encoding="utf-8") as file:
        kinds = Run.__annotations__
        return [Run(**{key: kinds[key](row[key] or 0) for key in kinds}) for row in csv.DictReader(file)]


def with_scores(module, query, key, value, mask, dropout=0.0, **_):
    """The kernels of Megatron-LM before flash attention. Its softmax also scales and masks, at no cost."""
    weights = functional.dropout((query @ key.mT).softmax(-1), dropout)
    return (weights @ value).transpose(1, 2), None


transformers.AttentionInterface.register("scores", with_scores)


@functools.lru_cache(1)
def weightless(name, layers, hidden, heads, kv_heads, ffn, vocab, attention):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    if name.startswith("GPT"):
        config = transformers.GPT2Config(**sizes, n_inner=ffn, n_positions=2048)
    else:
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=kv_heads, intermediate_size=ffn)
    config.update({"vocab_size": vocab, "use_cache": False})
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def graph_of(run):
    """What decides the graph. Runs that differ only in their stages and replicas share one."""
    shape = run.model, run.layers, run.hidden, run.heads, run.kv_heads, run.ffn, run.vocab, run.attention
    return shape, run.gpu, run.tensor, run.sequence, run.context, run.rows, run.length, run.recompute


def compiled(run):
    layout = [passes.LeafFusion(), passes.BlockGrouping(), passes.FuseKernels()]
    layout += [passes.TensorParallel(run.tensor, bool(run.sequence)), passes.ContextParallel(run.context)]
    # No pass recomputes the scores alone, so those runs are priced as if they kept them.
    layout += [passes.Recompute(selective=run.recompute == "selective")] * (run.recompute != "attention")
    tokens = torch.zeros(run.rows, run.length, dtype=torch.long)
    target = sc.Target(cluster=run.cluster(run.gpus), precision="bf16")
    model = weightless(*graph_of(run)[0])
    return sc.compile(model, layout, example={"input_ids": tokens, "labels": tokens}, target=target).ir


def predicted(run, ir):
    """With as many blocks in each piece, as these frameworks cut."""
    groups, pieces = ir.groups(), run.stages * run.chunks
    blocks = [group.index for group in groups if group.is_block]
    starts = (0, *(blocks[len(blocks) * piece // pieces] for piece in range(1, pieces)))
    schedule = "1f1b" if run.chunks == 1 else "interleaved"
    microbatches = run.global_batch * run.stages * run.tensor * run.context // (run.gpus * run.rows)
    job = sc.Target(cluster=run.cluster(run.gpus), microbatches=microbatches, zero=run.zero, precision="bf16")
    partition = Partition(schedule, piece_stages_for(schedule, run.stages, run.chunks), starts)
    return Estimator(ir, groups, run.stages, target=job).predict(partition)


def predictions(runs):
    """The seconds and peak bytes for each run."""
    found = {}
    for _, alike in itertools.groupby(sorted(runs, key=graph_of), graph_of):
        ir = None
        for run in alike:
            ir = ir or compiled(run)
            prediction = predicted(run, ir)
            found[run] = prediction.seconds, prediction.peak
    return found


def mean_error(pairs, factor=1.0):
    """In percent, of `(predicted, measured)` pairs."""
    return 100 * statistics.mean(abs(factor * ours / theirs - 1) for ours, theirs in pairs)


def common_factor(pairs):
    """What other kernels and another network would explain."""
    return statistics.median(theirs / ours for ours, theirs in pairs)
