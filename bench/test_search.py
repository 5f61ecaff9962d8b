"""The search: how long it takes for large jobs, and whether its first choice is the fastest when timed."""

import copy
import resource
import time

import pytest
import torch
import transformers

import stagecut as sc
from bench.settings import DEVICE, RANKS, TOY, sized
from bench.workloads import llama
from stagecut.cli.main import main
from stagecut.searching.choices import Choice, first_passes
from stagecut.searching.finder import find
from stagecut.testing import run_on_ranks
from stagecut.testing.benchmark import Contender, run_in_turns

pytestmark = pytest.mark.timeout(1800)

HEADS = {"num_attention_heads": 64, "num_key_value_heads": 8}
LARGE = {
    "Llama-70B": lambda: llama(8192, 28672, 80, 128256, **HEADS),
    "DeepSeek-V3": transformers.DeepseekV3Config,
    "Qwen3-30B-A3B": lambda: transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128),
}


def weightless(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))


def rows_of(count, length, device="cpu"):
    tokens = torch.randint(64, (count, length), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": tokens, "labels": tokens}


def searched(name, nodes, length, global_batch):
    model, cluster = weightless(LARGE[name]() if not TOY else llama(16, 32, 2, 64)), sc.Cluster("H100", nodes)
    options = {"tensor": 1, "context": 1, "stages": 1, "zero": 1} if TOY else {}
    start, example = time.perf_counter(), rows_of(1, 16 if TOY else length)
    best = sc.search(model, cluster=cluster, example=example, global_batch=global_batch, **options)[0]
    assert ": fits, " in repr(best)
    return repr(best), time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def test_llama_70b_on_64_gpus(report, gate):
    job = "Llama-70B", 8, 8192, 512
    # A process of its own, whose peak memory is the search's.
    best, seconds, peak = searched(*job) if TOY else run_on_ranks(1, searched, *job, timeout=900)[0]
    report(best)
    gate({"searching Llama-70B, time": seconds, "searching Llama-70B, memory": peak / 1e9})


@pytest.mark.skipif(TOY, reason="its toy is Llama's")
def test_deepseek_v3_on_2048_gpus(report, gate):
    best, seconds, _ = searched("DeepSeek-V3", 256, 4096, 15360)
    report(best)
    gate({"searching DeepSeek-V3, time": seconds})


@pytest.mark.skipif(TOY, reason="its toy is Llama's")
@pytest.mark.parametrize("name", ["Llama-70B", "Qwen3-30B-A3B"])
def test_128k_tokens_on_64_gpus(name, report):
    best, seconds, _ = searched(name, 8, 128 * 1024, 32)
    report(f"{best}, in {seconds:.0f} s")


#: All the layouts of a model are on the devices at once, with their optimizers.
WIDTH = sized(toy=32, cpu=256, gpu=1024)
#: Each one's config, the rows of a step, and their length.
SMALL = {
    "dense": (llama(2 * WIDTH, 6 * WIDTH, sized(toy=2, cpu=4, gpu=4), 2048), 4 * RANKS, WIDTH // 2),
    "moe": (
        transformers.MixtralConfig(
            hidden_size=WIDTH,
            intermediate_size=4 * WIDTH,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            vocab_size=2048,
        ),
        4 * RANKS,
        WIDTH // 2,
    ),
    "long": (llama(WIDTH, 2 * WIDTH, 4, 2048), 1, 12 * WIDTH),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if TOY:
        return sc.Cluster("CPU", gpus_per_node=RANKS)
    path = str(tmp_path_factory.mktemp("cluster") / "cluster.json")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # As the timed ranks have.
        assert main(["calibrate", "--output", path, "--gpus-per-node", str(RANKS)]) == 0
    return sc.Cluster(path)


def by_hand(name):
    """The usual layouts, so that the search is not judged by its own proposals alone."""
    rows, alone = SMALL[name][1], Choice(1, 1, 1, 1, 1)
    layouts = [alone._replace(tensor=RANKS, rows=rows), alone._replace(context=RANKS, rows=rows)]
    if rows > 1:
        layouts += [alone._replace(replicas=RANKS, rows=rows // RANKS, zero=zero) for zero in (0, 1)]
        layouts += [alone._replace(stages=RANKS, microbatches=rows, schedule="zbv", chunks=2)]
    if name == "moe":
        layouts += [alone._replace(replicas=RANKS, experts=RANKS, rows=rows // RANKS)]
    return layouts


def contenders(name, cluster, choices):
    config, rows, length = SMALL[name]

    def training(choice):
        target = choice.target(cluster, precision="bf16" if DEVICE == "cuda" else None)
        passes, example = choice.passes(first_passes(None), None), rows_of(choice.rows, length)
        pipe = sc.Pipeline(sc.compile(weightless(config), passes, example=example, target=target), seed=0)
        optimizer, batch = torch.optim.AdamW(pipe.parameters()), rows_of(rows // choice.replicas, length)
        return Contender(lambda: (pipe.train_step(batch), optimizer.step(), pipe.zero_grad()))

    return {str(choice): training(choice) for choice in choices}


@pytest.mark.parametrize("name", ["dense"] if TOY else SMALL)
def test_the_first_choice_against_timed_layouts(name, cluster, report, gate):
    config, rows, length = SMALL[name]
    given = {"passes": None, "precision": "auto", "optimizer": "adamw", "memory": None}
    given |= {"tensor": 1, "context": 1} if TOY else {}
    found = find(weightless(config), cluster, rows_of(1, length), rows, **given).layouts
    predicted = {str(each.choice): each.seconds for each in found}
    choices = list(dict.fromkeys([*(each.choice for each in found), *by_hand(name)]))[: 2 if TOY else None]
    rounds = sized(toy=1, cpu=7, gpu=10)
    timings = run_in_turns(contenders, name, cluster, choices, ranks=RANKS, rounds=rounds, device=DEVICE)
    seconds = {label: timings.median(label) for label in map(str, choices)}
    for label, real in seconds.items():
        report(
            f"{real:.3f} s for {label}"
            + (f" (predicted {predicted[label]:.3f})" if label in predicted else "")
        )
    regret = 100 * (seconds[str(choices[0])] / min(seconds.values()) - 1)
    gate({f"{name}, first choice over the fastest": regret})
