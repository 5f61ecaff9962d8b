import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import stagecut as sc
from stagecut.compiler import Estimator
from stagecut.compiler.cost.network import Network
from stagecut.compiler.model.axes import Axis, MeshShape
from tests.support.layouts import passes_for
from tests.support.models import batch_for, tiny

INSIDE, OUTSIDE = 1 / (0.8 * 450e9), 1 / (0.8 * 50e9)


def test_a_cluster_sets_the_job_and_takes_any_rate(tmp_path):
    cluster = sc.Cluster("h100", nodes=2, gpus_per_node=4, network_bandwidth=25e9)
    assert repr(cluster) == "Cluster('H100-80GB', nodes=2, gpus_per_node=4, network_bandwidth=2.5e+10)"
    target = sc.Target(cluster=cluster)
    assert (target.world_size, target.device, target.machine.network_bandwidth) == (8, "cuda", 25e9)
    (tmp_path / "c.json").write_text(json.dumps(cluster.to_dict()))
    assert sc.Cluster(tmp_path / "c.json") == cluster == pickle.loads(pickle.dumps(cluster))
    assert sc.Cluster(tmp_path / "c.json", nodes=3).world_size == 12


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sc.Cluster("A100"), "A100-40GB, A100-80GB"),
        (lambda: sc.Cluster("H100", nodes=0), "nodes=0"),
        (lambda: sc.Cluster("H100", network=1e9), "network_"),
        (lambda: sc.Cluster("H100", efficiency=80), "a share"),
        (lambda: sc.Cluster("H100", memory=float("nan")), "finite"),
        (lambda: sc.Cluster("H100", overhead=1e308), "from 0 to 1e"),
        (lambda: sc.Cluster(__file__), "stagecut calibrate"),
        (lambda: sc.Target(cluster="H100"), "stagecut.Cluster"),
        (lambda: sc.Target(cluster=sc.Cluster("H100"), world_size=4), "Leave world_size= out"),
        (lambda: sc.Target(cluster=sc.Cluster("H100"), device="cpu"), "Leave device= out"),
    ],
)
def test_refusals(make, words):
    with pytest.raises(sc.StagecutError, match=words):
        make()


def network(stages, replicas, per_node=8, **axes):
    mesh = MeshShape(stages, replicas, tuple(Axis(*each) for each in axes.items()))
    return Network(sc.Cluster("H100", gpus_per_node=per_node).machine, mesh)


def test_each_group_is_priced_on_the_links_that_it_uses():
    replicas = ("replica", "expert", "context")
    assert network(1, 4, tensor=8).ring(["tensor"]).seconds_per_byte == pytest.approx(INSIDE)
    assert network(1, 4, tensor=8).ring(replicas).seconds_per_byte == pytest.approx(OUTSIDE)
    # Four members on each node lead four rings out of it.
    assert network(1, 16, tensor=2).ring(replicas).seconds_per_byte == pytest.approx(OUTSIDE / 4)
    # The third group of three has one rank alone on the second node.
    assert network(1, 8, tensor=3).ring(["tensor"]).seconds_per_byte == pytest.approx(OUTSIDE)
    assert network(1, 32, expert=8).all_to_all("expert").seconds_per_byte == pytest.approx(INSIDE)
    assert network(1, 32, expert=16).all_to_all("expert").seconds_per_byte == pytest.approx(OUTSIDE * 8 / 15)
    assert network(1, 32, expert=8).ring(["replica"]).seconds_per_byte == pytest.approx(OUTSIDE)
    assert network(4, 4).between(0, 1).seconds_per_byte == pytest.approx(INSIDE)
    assert network(4, 4).between(2, 1).seconds_per_byte == pytest.approx(OUTSIDE)


@given(st.integers(1, 5), st.integers(2, 9), st.integers(1, 6), st.integers(1, 8))
def test_a_ring_is_never_faster_than_on_one_node(stages, replicas, tensor, per_node):
    spread, together = (network(stages, replicas, each, tensor=tensor) for each in (per_node, 1000))
    assert spread.ring(["replica"]).seconds(1e6) >= together.ring(["replica"]).seconds(1e6)


def test_ranks_wait_longer_for_the_busiest_when_each_has_fewer_experts():
    free = {"node_bandwidth": 1e30, "node_latency": 0, "memory_bandwidth": 1e30, "overhead": 0}
    model, waits = tiny("mixtral", num_hidden_layers=1), []
    target = sc.Target(cluster=sc.Cluster("H100", gpus_per_node=4, **free))
    for degree in (2, 4):
        program = sc.compile(model, passes_for(1, degree), example=batch_for("mixtral"), target=target)
        work = Estimator(program.ir, program.ir.groups(), 1).work
        (block,) = (each.causes for each in work if "expert traffic" in each.causes)
        waits.append(block["expert traffic"] / block["compute"])
    assert 0.001 < 2 * waits[0] < waits[1] < 0.32


def test_small_and_thin_products_run_at_a_lower_rate():
    machine = sc.Cluster("H100").machine

    def share(*shape):
        return 2 * shape[0] * shape[1] * shape[2] / machine.matmul(*shape, torch.bfloat16)

    assert share(8192, 8192, 8192) > 0.95
    assert share(512, 8192, 1024) < 0.5
    assert share(8192, 16, 8192) < 0.1


def prediction(model, example, cluster, **target):
    job = sc.Target(cluster=cluster, **target)
    return sc.compile(model, passes_for(1), example=example, target=job).plan.to_dict()["prediction"]


def test_throughput_counts_the_models_tokens_and_flops():
    model, example = tiny("llama"), batch_for("llama", rows=2)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(**example).loss.backward()
    found = prediction(model, example, sc.Cluster("H100", gpus_per_node=2), microbatches=3, precision="bf16")
    step = found["step_seconds"]
    assert found["tokens_per_second"] * step == pytest.approx(2 * 3 * example["input_ids"].numel())
    assert found["mfu"] * step * 989e12 == pytest.approx(3 * counter.get_total_flops(), rel=0.01)
    assert sum(found["seconds"].values()) == pytest.approx(step)
    # So small a model waits for its host.
    assert next(iter(found["seconds"])) == "host"
    assert found["seconds"]["optimizer"] > 0


def test_on_cuda_the_sum_of_gradients_hides_behind_the_last_backward():
    with torch.device("meta"):
        model = tiny("llama", hidden_size=2048, intermediate_size=8192, head_dim=64)
    cluster, waits = sc.Cluster("H100", nodes=2, gpus_per_node=1), []
    for length in (16, 32768):
        tokens = torch.ones(1, length, dtype=torch.long)
        found = prediction(model, {"input_ids": tokens, "labels": tokens}, cluster, precision="bf16")
        waits.append(found["seconds"]["data traffic"])
    assert waits[1] < waits[0] / 3


def test_a_plan_for_a_cluster_runs_on_the_machine_at_hand():
    target = sc.Target(cluster=sc.Cluster("H100", nodes=2), microbatches=2)
    program = sc.compile(tiny("llama"), passes_for(2), example=batch_for("llama"), target=target)
    assert "verdict: fits, with" in str(program.plan)
    pipe = sc.Pipeline(program)
    assert pipe.plan.to_dict()["cluster"] is None
    assert pipe.train_step(batch_for("llama")).isfinite()
