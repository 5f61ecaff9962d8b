"""Ways to start a Mixtral on four ranks, and the anonymous memory that each takes."""

import gc
import os
import threading
import time
from dataclasses import dataclass

import torch
import transformers

import stagecut as sc
from bench.resident import follow_live_memory, peak_during
from stagecut.passes import BlockGrouping, ExpertPartition, FuseKernels, LeafFusion, StageAssignment

RANKS = 4
EXPERT_DEGREE = 2
_SAMPLE_SECONDS = 0.0005


def mixtral(width, depth):
    return transformers.MixtralConfig(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=depth,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_local_experts=8,
    )


def _pipeline(folder, device, **source):
    with torch.device(device):
        model = transformers.MixtralForCausalLM(transformers.AutoConfig.from_pretrained(folder))
    passes = [
        LeafFusion(),
        BlockGrouping(),
        FuseKernels(),
        ExpertPartition(degree=EXPERT_DEGREE),
        StageAssignment(stages=1),
    ]
    return sc.Pipeline(sc.compile(model, passes=passes), zero=3, device="cpu", **source)


def from_checkpoint(folder):
    return _pipeline(folder, "meta", weights=folder)


def from_seed(folder):
    return _pipeline(folder, "meta", seed=0)


def built_then_sharded(folder):
    return _pipeline(folder, "cpu")


def transformers_own(folder):
    from transformers.distributed import DistributedConfig

    layout = DistributedConfig(ep_size=EXPERT_DEGREE, fsdp_size=RANKS)
    return transformers.MixtralForCausalLM.from_pretrained(folder, distributed_config=layout)


class AnonymousPeak:
    """The most that a block of code adds to the process's resident anonymous memory.

    Linux keeps a high-water mark only of all resident pages, mapped files included, so this samples.
    """

    def __enter__(self):
        gc.collect()
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        self._before, self.bytes = self._resident(), 0
        self._running = True
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._running = False
        self._thread.join()
        self._sample()
        os.close(self._status)

    def _resident(self):
        return 1024 * int(os.pread(self._status, 1 << 14, 0).partition(b"RssAnon:")[2].split()[0])

    def _sample(self):
        self.bytes = max(self.bytes, self._resident() - self._before)

    def _watch(self):
        while self._running:
            self._sample()
            time.sleep(_SAMPLE_SECONDS)


@dataclass(frozen=True)
class Memory:
    peak: int
    shards: int

    @property
    def excess(self):
        return self.peak - self.shards


def measure(start, folder, tiny_folder):
    """Runs on each rank. A tiny model goes first, so that lazy imports are not counted as weights."""
    transformers.logging.disable_progress_bar()
    follow_live_memory()
    start(tiny_folder)
    started = []
    if start in (from_seed, built_then_sharded):
        # These map no files, so the high-water mark serves. Sampling misses more of a short start's peaks.
        gc.collect()
        peak = peak_during(lambda: started.append(start(folder)), device="cpu")
    else:
        with AnonymousPeak() as sampled:
            started.append(start(folder))
        peak = sampled.bytes
    local = [each.to_local() if hasattr(each, "to_local") else each for each in started[0].parameters()]
    return Memory(peak, sum(each.nbytes for each in local))
