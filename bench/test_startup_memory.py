"""Start-up memory of a Mixtral of about 1 GB on four CPU ranks, with experts and ZeRO-3."""

import sys
import time

import pytest
import torch
import transformers

from bench import startup
from bench.gates import FAILED, GATES
from bench.settings import TOY
from stagecut.testing import run_on_ranks

WIDTH = 32 if TOY else 1024
DEPTHS = (1, 2) if TOY else (2, 8)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory counters")


def block_bytes():
    with torch.device("meta"):
        block = transformers.MixtralModel(startup.mixtral(WIDTH, 1)).layers[0]
    return sum(each.nbytes for each in block.parameters())


@pytest.fixture(scope="module")
def excesses(tmp_path_factory):
    """`excesses(start, report)` gives the worst rank's peak over its shards at each depth."""

    def saved(width, depth):
        folder = tmp_path_factory.mktemp("mixtral")
        transformers.MixtralForCausalLM(startup.mixtral(width, depth)).save_pretrained(folder)
        return folder

    tiny, folders = saved(32, 1), {depth: saved(WIDTH, depth) for depth in DEPTHS}

    def run(start, report, depths=DEPTHS):
        results = []
        for depth in depths:
            folder = folders[depth]
            ranks = run_on_ranks(startup.RANKS, startup.measure, start, folder, tiny)
            worst = max(ranks, key=lambda memory: memory.excess)
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            report(
                f"{depth} layers, {size / 1e6:.0f} MB: peak {worst.peak / 1e6:.0f} MB, shards "
                f"{worst.shards / 1e6:.0f} MB, excess {worst.excess / block_bytes():.2f} blocks "
                f"of {block_bytes() / 1e6:.0f} MB"
            )
            assert size / startup.RANKS * 0.9 < worst.shards < size / 2
            results.append(worst.excess / block_bytes())
        return results

    yield run
    for folder in folders.values():
        for file in folder.glob("*.safetensors"):
            file.unlink()


def test_the_meter_sees_memory_that_is_freed_again():
    with startup.AnonymousPeak() as peak:
        spike = torch.ones(100_000_000, dtype=torch.uint8)
        time.sleep(0.05)
        del spike
    assert peak.bytes == pytest.approx(100e6, rel=0.05)


@pytest.mark.parametrize("source", ["weights", "seed"])
def test_the_peak_stays_within_one_block_of_the_shards(source, excesses, report, gate):
    shallow, deep = excesses(startup.from_seed if source == "seed" else startup.from_checkpoint, report)
    row = f"start-up with {source}="
    gate({f"{row}, excess": max(shallow, deep), f"{row}, growth": deep - shallow})


def test_sharding_after_building_every_layer_fails_that_gate(excesses, report):
    (deep,) = excesses(startup.built_then_sharded, report, DEPTHS[-1:])
    assert TOY or GATES["start-up with seed=, excess"].verdict(deep) == FAILED


def test_transformers_own_start_up(excesses, report):
    distributed = pytest.importorskip("transformers.distributed")
    if not hasattr(distributed.DistributedConfig, "ep_size"):
        pytest.skip("this transformers has no expert parallelism with FSDP")
    excesses(startup.transformers_own, report, DEPTHS[-1:])
