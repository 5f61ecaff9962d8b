import copy
import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stagecut as sc
from stagecut.compiler.cost.workload import Workload
from stagecut.passes import BlockGrouping, LeafFusion, TensorParallel
from stagecut.searching.choices import Batches, Choice, Fixed, first_passes
from tests.support.layouts import passes_for
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same, gradients, reference_step, split
from tests.support.plain import Stack, rows

#: It has 250M parameters, and so 4.2 GiB of weights and state.
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 512, "num_hidden_layers": 4}
UNDIVIDED = {"tensor": 1, "context": 1}


def weightless(name="llama", **sizes):
    with torch.device("meta"):
        return tiny(name, **SIZES | sizes)


def tokens(count=1, length=1024):
    return dict.fromkeys(("input_ids", "labels"), torch.ones(count, length, dtype=torch.long))


def searched(model, cluster, global_batch=16, **options):
    return sc.search(model, cluster=cluster, example=tokens(), global_batch=global_batch, **options)


def seconds(program):
    return program.plan.to_dict()["prediction"]["step_seconds"]


def test_the_first_is_as_fast_as_the_best_of_all_layouts_that_fit():
    model, budget = weightless(), 3 << 30
    cluster = sc.Cluster("A100-80GB", nodes=2, gpus_per_node=1, network_bandwidth=3e9)
    found = searched(model, cluster, 4, memory=budget, **UNDIVIDED)
    assert list(map(seconds, found)) == sorted(map(seconds, found))
    for plan in (each.plan.to_dict() for each in found):
        assert plan["mesh"]["data"] * plan["microbatches"] * plan["microbatch"]["rows"] == 4
        assert max(stage["memory"]["peak"] for stage in plan["stages"]) <= budget
    every = []
    for (stages, zero), count in itertools.product([(2, 0), (1, 1), (1, 2), (1, 3)], (1, 2)):
        target = sc.Target(cluster=cluster, microbatches=2 * stages // count, zero=zero, precision="bf16")
        plan = sc.compile(model, passes_for(stages), example=tokens(count), target=target).plan.to_dict()
        if max(stage["memory"]["peak"] for stage in plan["stages"]) <= budget:
            every.append(plan["prediction"]["step_seconds"])
    assert seconds(found[0]) <= 1.02 * min(every)
    # So slow a network makes replicas the worse choice.
    assert "in 2 stages" in repr(found[0])


def test_what_is_fixed_stays_and_a_single_row_is_divided():
    cluster = sc.Cluster("H100", gpus_per_node=2)
    found = searched(weightless(), cluster, 1, stages=1, zero=1, sequence=False)
    plans = [each.plan.to_dict() for each in found]
    assert {(each["mesh"]["tensor"], each["mesh"]["context"]) for each in plans} == {(2, 1), (1, 2)}
    assert all(each["zero"] == 1 and not each["modes"] for each in plans)


def train_the_first(fixed):
    model, batch = tiny("mixtral", num_hidden_layers=2), batch_for("mixtral")
    reference, cluster = copy.deepcopy(model), sc.Cluster("CPU", gpus_per_node=2)
    program = sc.search(model, cluster=cluster, example=split(batch, 4)[0], global_batch=4, **fixed)[0]
    pipe, plan = sc.Pipeline(program), program.plan.to_dict()
    assert pipe.plan.to_dict() == plan
    pipe.train_step(split(batch, pipe.data_size)[pipe.data_rank])
    reference_step(reference, split(batch, pipe.data_size * plan["microbatches"]))
    assert_same(pipe.full_gradients(), gradients(reference))


def test_a_program_that_it_returns_trains_by_its_plan(ranks):
    ranks.run(2, train_the_first, {"experts": 2, "zero": 3, "rows": 1})


def test_a_refusal_of_sequence_parallelism_leaves_the_tensor_degree():
    def picky(ir):
        if ir.modes:
            raise sc.StagecutError("not by tokens.")

    options = {"passes": [*first_passes(None), picky], "tensor": 2}
    (found,) = searched(weightless(num_hidden_layers=1), sc.Cluster("H100", gpus_per_node=2), 1, **options)
    assert "tensor 2" in repr(found)


def test_no_zero_bubble_schedule_is_proposed_without_weight_gradients_to_put_off():
    found = searched(tiny("llama"), sc.Cluster("H100", gpus_per_node=2), 1, stages=2)
    assert {each.plan.to_dict()["schedule"] for each in found} <= {"1f1b", "interleaved"}


@pytest.mark.parametrize(("count", "vocabulary"), [(1, 100_000), (2, 64)])
def test_a_fixed_layout_that_does_not_fit_gets_only_advice_that_helps(count, vocabulary):
    model = weightless(hidden_size=16, intermediate_size=64, head_dim=8, vocab_size=vocabulary)
    with pytest.raises(sc.StagecutError, match="--global-batch") as error:
        sc.compile(model, passes_for(1, memory=1), example=tokens(count))
    assert ("fewer rows" in str(error.value)) == (count > 1)
    assert ("FusedLoss" in str(error.value)) == (vocabulary > 64)


def test_the_screening_prices_another_expert_degree_as_its_own_compilation_does():
    def workload(degree):
        target = sc.Target(world_size=4)
        ir = sc.compile(tiny("mixtral"), passes_for(1, degree), example=tokens(2, 8), target=target).ir
        return Workload.of(ir, ir.groups()), ir, ir.groups()

    two, ir, groups = workload(2)
    derived, four = two.with_experts(ir, groups, 4), workload(4)[0]
    assert derived.own == four.own != two.own
    for ours, real in zip(derived.loads, four.loads, strict=True):
        assert ours._replace(gradients=0, largest_gradient=0) == real._replace(
            gradients=0, largest_gradient=0
        )
        assert ours.gradients == pytest.approx(real.gradients)


def test_weight_gradients_are_put_off_in_divided_blocks_too():
    def deferred(*extra):
        passes = [LeafFusion(), BlockGrouping(), *extra]
        target = sc.Target(world_size=2, device="cpu")
        ir = sc.compile(weightless(), passes, example=tokens(), target=target).ir
        return sum(load.seconds.weight_grad for load in Workload.of(ir, ir.groups()).loads)

    assert deferred(TensorParallel(2)) == pytest.approx(deferred() / 2, rel=0.05)


def test_frozen_weights_need_less():
    model, cluster = weightless(), sc.Cluster("H100", gpus_per_node=1, memory=3 << 30, host_memory=1)
    with pytest.raises(sc.StagecutError, match=r"needs at least \d.\d GiB .* fits is (\d+) nodes") as error:
        searched(model, cluster, 8, **UNDIVIDED)
    assert int(re.search(r"(\d+) nodes", str(error.value))[1]) > 1
    model.requires_grad_(False).lm_head.requires_grad_(True)
    assert searched(model, cluster, 8, rows=1)


def test_it_offloads_only_if_nothing_fits_without():
    def offloads(memory):
        plan = searched(weightless(), sc.Cluster("H100", gpus_per_node=1), 1, memory=memory)[0].plan.to_dict()
        return plan["offload_optimizer"]

    assert offloads("3GiB")
    assert not offloads("8GiB")


def test_the_nearest_change_is_to_free_an_option():
    cluster = sc.Cluster("H100", gpus_per_node=4, host_memory=1)
    with pytest.raises(sc.StagecutError, match="nearest change that fits is to leave stages open"):
        searched(weightless(), cluster, memory="3GiB", stages=1, zero=0, **UNDIVIDED)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stage": 2}, "stages"),
        ({"zero": 4}, "zero=4"),
        ({"schedule": "zbv", "chunks": 3}, "does not fit"),
        ({"passes": passes_for(2)}, "the option stages"),
        ({"global_batch": 0}, "global_batch=0"),
        ({"cluster": "H100"}, "stagecut.Cluster"),
        ({"stages": 3}, "must be 2, .* leave stages open"),
    ],
)
def test_refusals(options, words):
    usual = {"cluster": sc.Cluster("CPU", gpus_per_node=2), "example": rows(), "global_batch": 4}
    with pytest.raises(sc.StagecutError, match=words):
        sc.search(Stack(), **usual | UNDIVIDED | options)


@given(st.integers(1, 200), st.integers(1, 12), st.integers(1, 3))
def test_every_way_to_divide_a_batch_has_all_of_its_rows(global_batch, replicas, own):
    batches = Batches({"x": torch.arange(own), "scale": torch.tensor(1.0)}, global_batch)
    counts = batches.row_counts(replicas, Fixed())
    assert counts == [each for each in range(1, 201) if global_batch % (each * replicas) == 0]
    assert all(len(batches.microbatch(each)["x"]) == each for each in counts)
    packed = Batches({"x": torch.ones(own), "bounds": torch.ones(5)}, global_batch)
    assert set(packed.row_counts(replicas, Fixed())) <= {own}


def test_dividing_passes_come_before_those_that_wrap_blocks():
    passes = Choice(2, 1, 2, 1, 1).passes([*first_passes(None), print], None)
    assert [type(each).__name__ for each in passes[3::2]] == ["TensorParallel", "StageAssignment"]
