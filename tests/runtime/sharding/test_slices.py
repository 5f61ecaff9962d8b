"""The store on added axes, with gradients that can be worked out by hand."""

import itertools
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
from torch import nn

from stagecut.compiler.model.axes import Axis
from stagecut.compiler.model.layouts import Sharding
from stagecut.runtime.job.mesh import Mesh, pick_device
from stagecut.runtime.sharding.shard import local_part
from stagecut.runtime.sharding.store import ParameterStore
from tests.runtime.sharding.test_store import place

SHAPES = {"matrix": (6, 5), "vector": (6,), "whole": (3, 2), "scalar": ()}
#: Rows with one, two and three holders, in another order on each.
TANGLED = ((range(4, 6), range(2)), (range(1, 3),), (range(3, 5), range(1, 2)), (range(3, 4), range(5, 6)))
HALVES, OVERLAPPING = ((range(3, 5),), (range(3),)), ((range(4),), (range(2, 6),))


def weights():
    torch.manual_seed(0)
    return nn.Sequential(nn.ParameterDict({name: torch.randn(shape) for name, shape in SHAPES.items()}))


def take_over(axes, edits, zero, degree=1, device="cpu"):
    model, mesh = weights(), Mesh(1, degree, pick_device(device), timedelta(seconds=60), axes)
    placement = place(model, 1, pieces=(("0",),))
    layouts = {name: replace(each, **edits.get(name[2:], {})) for name, each in placement.layouts.items()}
    return model, mesh, ParameterStore(model, replace(placement, axes=axes, layouts=layouts), mesh, zero=zero)


def step(model, store, loss):
    store.begin_step(True)
    value = store.call("0", loss, (model[0],), {})
    with store.backward(0, last=True):
        value.backward()
    store.end_step(True)


def sliced(tensor, edit, indices):
    for each in edit.get("shardings", ()):
        rows = torch.tensor(list(itertools.chain(*each.ranges[indices[each.axis.name]])))
        tensor = tensor.index_select(each.dim, rows)
    return tensor


def term(tensor, edit, indices):
    """One rank's loss from its slice of a weight. It is the same on ranks that hold replicas."""
    own = [*edit.get("summed", ()), *(each.axis for each in edit.get("shardings", ()))]
    place = tuple(at for axis, at in indices.items() if axis in ("data", "context", *map(str, own)))
    return place, (tensor * (1 + sum(at * 3**power for power, at in enumerate(place)))).sin().sum()


def sums_every_term_once(axes, edits, degree=1):
    for zero in range(4):
        model, mesh, store = take_over(axes, edits, zero, degree)
        names = ["data", "expert", *map(str, axes)]
        everyone = [{name: mesh.index(name, rank) for name in names} for rank in range(mesh.world_size)]

        def loss(held, own=everyone[mesh.rank]):
            return sum(term(held[name], edits.get(name, {}), own)[1] for name in SHAPES)

        reference = weights()
        for _ in range(2):
            step(model, store, loss)
            for name, weight in reference[0].items():
                edit = edits.get(name, {})
                sum(dict(term(sliced(weight, edit, at), edit, at) for at in everyone).values()).backward()
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        torch.testing.assert_close(store.clip_grad_norm_(1.0), expected)
        gradients = store.full_gradients()
        torch.testing.assert_close(
            gradients, {name: each.grad for name, each in reference.named_parameters()}
        )
        torch.testing.assert_close(store.full_state_dict(), reference.state_dict(), rtol=0, atol=0)
        for name, shard in store.shards.items():
            assert torch.equal(local_part(shard.parameter.grad), shard.held.take(gradients[name])), name


def test_rows_with_any_holders_are_summed_once_and_counted_once(ranks):
    axis = Axis("tensor", 4)
    tangled = {"shardings": (Sharding(axis, 0, TANGLED),)}
    edits = {"matrix": tangled, "vector": tangled, "scalar": {"summed": (axis,)}}
    ranks.run(4, sums_every_term_once, (axis,), edits)


def test_a_weight_on_two_axes(ranks):
    mine, tensor = Axis("mine", 2), Axis("tensor", 2)
    rows, columns = Sharding(tensor, 0, OVERLAPPING), Sharding(mine, 1, HALVES)
    edits = {
        "matrix": {"shardings": (rows, columns)},
        "vector": {"shardings": (rows,), "summed": (mine,)},
        "whole": {"summed": (tensor, mine)},
    }
    ranks.run(4, sums_every_term_once, (mine, tensor), edits)


def test_slices_under_zero_over_replicas_and_over_context(ranks):
    tensor, context = Axis("tensor", 2), Axis("context", 2)
    rows = {"shardings": (Sharding(tensor, 0, OVERLAPPING),)}
    edits = {"matrix": rows, "vector": rows, "whole": {"summed": (tensor,)}}
    ranks.run(4, sums_every_term_once, (tensor,), edits)
    ranks.run(4, sums_every_term_once, (context, tensor), edits)
    ranks.run(4, sums_every_term_once, (context,), {})


def test_slices_of_divided_experts(ranks):
    tensor, experts = Axis("tensor", 2), Sharding(Axis("expert", 2), 0, ((range(3),), (range(3, 6),)))
    edits = {"matrix": {"shardings": (experts, Sharding(tensor, 1, HALVES))}}
    ranks.run(4, sums_every_term_once, (tensor,), edits, 2)
    ranks.run(4, sums_every_term_once, (Axis("context", 2),), {"matrix": {"shardings": (experts,)}}, 2)


def norm_of_a_divided_3_and_a_replicated_4(device="cpu"):
    axis = Axis("tensor", 2)
    edits = {"vector": {"shardings": (Sharding(axis, 0, ((range(3),), (range(3, 6),))),)}}
    model, mesh, store = take_over((axis,), edits, zero=0, device=device)
    part = torch.tensor([[1.0, 2.0, 0.0], [0.0, 0.0, 2.0]], device=mesh.device)[mesh.rank]
    step(model, store, lambda held: held["vector"] @ part + 4 * held["scalar"])
    return store.clip_grad_norm_(10.0).item()


def test_a_replicated_gradient_counts_once_in_the_norm(ranks):
    assert ranks.run(2, norm_of_a_divided_3_and_a_replicated_4) == pytest.approx([5, 5])
