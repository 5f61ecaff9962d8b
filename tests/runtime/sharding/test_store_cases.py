"""ParameterStore's precision, sources, memory and refusals."""

import copy
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.tensor import DTensor

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.sharding import bucket
from stagecut.runtime.sharding.shard import local_part
from stagecut.runtime.sharding.split import Split, chunk_lengths
from stagecut.runtime.sharding.store import ParameterStore
from stagecut.runtime.sharding.whole_weights import checksum
from tests.runtime.sharding.test_store import (
    LEVELS,
    close,
    compare_gradients,
    compare_weights,
    make_mesh,
    place,
    reference_step,
    run_piece,
    seeded,
    tokens,
    train_step,
)


def chain_store(model, mesh, bf16=False, **options):
    pieces = (tuple(name for name, _ in model.named_children()),)
    return ParameterStore(model, place(model, 1, pieces=pieces, bf16=bf16), mesh, **options)


def chain_forward(store, model, x):
    for name, child in model.named_children():
        x = store.call(name, child, (x,), {})
    return x


def chain_step(store, model, x):
    store.begin_step(True)
    loss = chain_forward(store, model, x).sum()
    with store.backward(0, last=True):
        loss.backward()
    store.end_step(True)


def linears(count=3):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))


@given(
    st.lists(st.integers(1, 9), min_size=2, max_size=3),
    st.integers(0, 1),
    st.integers(1, 3),
    st.integers(1, 4),
)
def test_rows_carry_any_split_there_and_back(shape, dim, outer, inner):
    whole = torch.randn(shape)
    split = Split(None, tuple(shape), dim, chunk_lengths(shape[dim], outer, inner))
    nested = [piece.shape[dim] for part in whole.chunk(outer, dim) for piece in part.chunk(inner, dim)]
    assert [length for length in split.lengths if length] == nested
    rows, back = split.to_rows(whole), torch.empty(shape)
    split.from_rows(rows, back)
    assert torch.equal(back, whole)
    assert not split.rows_hold_whole or torch.equal(rows.flatten()[: whole.numel()], whole.flatten())


def computes_in_bf16(degree):
    mesh, kept = make_mesh(1, degree), frozenset({"plain.gain"})
    for zero in LEVELS:
        model = seeded().to(torch.bfloat16) if zero % 2 else seeded()
        master, reference = copy.deepcopy(model).float(), copy.deepcopy(model).float()
        store = ParameterStore(model, place(model, 1, degree, bf16=True, kept=kept), mesh, zero=zero)
        assert model.plain.shift.dtype == (torch.bfloat16 if zero % 2 else torch.float32)
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, master)]
        for step in range(2):
            for (name, low), high in zip(reference.named_parameters(), master.parameters(), strict=True):
                low.grad, low.data = None, high.data.to(torch.float32 if name in kept else torch.bfloat16)
                low.grad_dtype = torch.float32
            reference_step(reference, step, mesh.replicas)
            train_step(store, model, mesh, step, torch.bfloat16)
            compare_gradients(store, reference)
            for high, gradient in zip(master.parameters(), store.full_gradients().values(), strict=True):
                high.grad = gradient
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        state = store.full_state_dict()
        for name, high in master.named_parameters():
            close(state[name], high.detach(), name)


def test_bf16_alone():
    computes_in_bf16(1)


class RecordingSource:
    def __init__(self, model):
        self.state, self.reads = model.state_dict(), []

    def read_into(self, name, held, out):
        self.reads.append((name, held))
        held.read(self.state[name], out)

    def buffer(self, name):
        return self.state[name].clone()


def fills_from_a_source(stages, degree):
    mesh = make_mesh(stages, degree)
    for zero in (0, 3):
        reference, model = seeded(), seeded(1).to("meta")
        model.head.weight = model.embed.weight
        source = RecordingSource(reference)
        store = ParameterStore(model, place(model, stages, degree), mesh, zero=zero, source=source)
        assert sorted(source.reads) == sorted((name, shard.held) for name, shard in store.shards.items())
        compare_weights(store, reference)
        train_step(store, model, mesh, 0)
        reference_step(reference, 0, mesh.replicas)
        compare_gradients(store, reference)


def takes_any_adam():
    mesh = make_mesh(1, 2)
    for zero, options in (
        (0, {"foreach": True}),
        (1, {"fused": True}),
        (3, {"foreach": True}),
        (3, {"fused": True}),
    ):
        model, reference = seeded(), seeded()
        store = ParameterStore(model, place(model, 1, 2), mesh, zero=zero)
        parameters = [shard.parameter for shard in store.shards.values()]
        optimizers = [
            torch.optim.AdamW(each, eps=1e-3, **options) for each in (parameters, reference.parameters())
        ]
        for step in range(2):
            train_step(store, model, mesh, step)
            reference_step(reference, step, mesh.replicas)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        compare_weights(store, reference)


def gathers_two_units_at_most():
    model, reference, seen = linears(5), linears(5), []
    store = chain_store(model, make_mesh(), zero=3)
    assert store.divides.weights

    def count(*_):
        seen.append(sum(layer.weight.untyped_storage().nbytes() > 0 for layer in model))

    for layer in model:
        layer.register_forward_hook(count)
        layer.register_full_backward_hook(count)
    with torch.inference_mode():
        store.begin_step(False)
        output = chain_forward(store, model, torch.ones(4))
        store.end_step(False)
    close(output, reference(torch.ones(4)).detach())
    chain_step(store, model, torch.ones(4, requires_grad=True))
    (2 * reference(torch.ones(4)).sum()).backward()
    compare_gradients(store, reference)
    assert len(seen) == 15
    assert set(seen) <= {1, 2}
    assert all(type(layer) is nn.Linear for layer in model)


def gathers_again_only_what_changed():
    mesh, model, reference = make_mesh(), linears(), linears()
    store = chain_store(model, mesh, zero=1)
    with mock.patch.object(
        bucket.Bucket, "request", autospec=True, side_effect=bucket.Bucket.request
    ) as gather:
        chain_step(store, model, torch.ones(4))
        chain_step(store, model, torch.ones(4))
        assert gather.call_count == 3
        if mesh.rank == 1:
            local_part(store.shards["1.weight"].parameter).data.neg_()
        reference[1].weight.data[2:].neg_()
        store.begin_step(False)
        assert [list(call.args[0].specs) for call in gather.call_args_list[3:]] == [["1.weight", "1.bias"]]
    close(chain_forward(store, model, torch.ones(4)), reference(torch.ones(4)))
    store.end_step(False)


@given(
    shape=st.tuples(st.integers(2, 70), st.sampled_from([2, 64, 1021, 1024])),
    dtype=st.sampled_from([torch.bfloat16, torch.float32, torch.float64]),
    edit=st.sampled_from(
        [
            torch.neg,
            torch.flipud,
            torch.fliplr,
            torch.t,
            lambda weight: weight * 2,
            lambda weight: weight.roll(1),
            lambda weight: weight[[1, 0, *range(2, len(weight))]],
        ]
    ),
)
def test_a_checksum_tells_an_edited_shard(shape, dtype, edit):
    weight = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    assert torch.equal(checksum(weight.flatten()), checksum(weight.flatten().clone()))
    assert not torch.equal(checksum(weight.flatten()), checksum(edit(weight).flatten()))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(5, 4))
        self.counts = nn.Parameter(torch.arange(3), requires_grad=False)

    def forward(self, x):
        return {"x": x, "rows": self.rows[: int(self.counts[2])]}


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, dtype=torch.float64))
        self.bias = nn.Parameter(torch.randn(4))

    def forward(self, both):
        both["x"].add_(self.bias)
        return ((both["x"] + both["rows"]).double() @ self.weight).view(-1)


class Awkward(nn.Sequential):
    """Sparse gradients, an output that is a view of a weight, writes to inputs and views, mixed dtypes."""

    def __init__(self):
        super().__init__(nn.Embedding(6, 4, sparse=True), Table(), InPlace(), nn.ReLU(inplace=True))
        self.append(nn.Linear(8, 1, dtype=torch.float64))


def trains_awkward_modules():
    mesh = make_mesh()
    for zero in LEVELS:
        model, reference = seeded(0, Awkward), seeded(0, Awkward)
        store = chain_store(model, mesh, zero=zero)
        for _ in range(2):
            chain_step(store, model, torch.tensor([1, 2 + mesh.rank]))
            for rank in range(mesh.replicas):
                reference(torch.tensor([1, 2 + rank])).sum().backward()
        reference[0].weight.grad = reference[0].weight.grad.to_dense()
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        close(store.clip_grad_norm_(1.0), expected)
        for gradient, parameter in zip(store.full_gradients().values(), reference.parameters(), strict=True):
            close(gradient, parameter.grad)


def test_awkward_modules_alone():
    trains_awkward_modules()


def sums_large_tensors():
    mesh = make_mesh()
    for zero in LEVELS:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(600, 1001), nn.Linear(1001, 300))
        reference = copy.deepcopy(model)
        store = chain_store(model, mesh, zero=zero)
        chain_step(store, model, torch.full((600,), mesh.rank + 1.0))
        for rank in range(mesh.replicas):
            reference(torch.full((600,), rank + 1.0)).sum().backward()
        compare_gradients(store, reference)


def sums_during_the_last_backward():
    mesh = make_mesh()
    model, reference = (
        seeded(0, lambda: nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512))) for _ in "ab"
    )
    store, taken = chain_store(model, mesh), []
    model[0].weight.register_hook(lambda _: taken.append(model[1].weight.grad is None))
    for _ in range(2):
        store.begin_step(True)
        loss = chain_forward(store, model, torch.ones(4)).sum()
        with store.backward(0, last=True):
            loss.backward()
        # As a put-off weight gradient does, on one replica only.
        if mesh.rank == 1:
            model[1].weight.sum().backward()
        store.end_step(True)
        (2 * reference(torch.ones(4)).sum() + reference[1].weight.sum()).backward()
        compare_gradients(store, reference)
    assert taken == [True, False]


def recovers_after_an_abort():
    mesh = make_mesh()
    for zero in LEVELS:
        model, reference = seeded(), seeded()
        store = ParameterStore(model, place(model, 1), mesh, zero=zero)
        store.begin_step(True)
        hidden = run_piece(model, 0, tokens(0, 0, 0), 0, store.call)
        loss = run_piece(model, 1, hidden.detach().requires_grad_(), 0, store.call)
        with store.backward(1, last=False):
            loss.backward()
        model.again.register_full_backward_hook(lambda *_: 1 / 0)
        hidden = run_piece(model, 0, tokens(0, 0, 0), 0, store.call)
        with pytest.raises(ZeroDivisionError), store.backward(0, last=False):
            hidden.sum().backward()
        store.abort_step()
        model.again._backward_hooks.clear()
        train_step(store, model, mesh, 1)
        reference_step(reference, 1, mesh.replicas)
        compare_gradients(store, reference)


def early_optimizer_trains_or_is_refused():
    mesh = make_mesh()
    for zero in (0, 1, 3):
        model, reference = linears(), linears()
        originals, memory = list(model.parameters()), weakref.ref(model[0].weight.untyped_storage())
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
        store = chain_store(model, mesh, zero=zero)
        chain_step(store, model, torch.ones(4))
        if zero == 0:
            assert all(a is b.parameter for a, b in zip(originals, store.shards.values(), strict=True))
            (2 * reference(torch.ones(4)).sum()).backward()
            for optimizer in optimizers:
                optimizer.step()
            compare_weights(store, reference)
        else:
            assert all(isinstance(shard.parameter, DTensor) for shard in store.shards.values())
            assert memory() is None
            with pytest.raises(StagecutError, match=r"pipe\.parameters"):
                optimizers[0].step()


def keeps_the_first_replicas_buffers():
    mesh, model = make_mesh(), nn.Sequential(nn.BatchNorm1d(4))
    store = chain_store(model, mesh)
    chain_step(store, model, torch.full((2, 4), mesh.rank + 1.0))
    close(store.full_state_dict()["0.running_mean"], torch.full((4,), 0.1))
    close(model[0].running_mean, torch.full((4,), 0.1 * (mesh.rank + 1)))


@pytest.mark.parametrize(
    "check",
    [
        gathers_two_units_at_most,
        gathers_again_only_what_changed,
        trains_awkward_modules,
        sums_large_tensors,
        sums_during_the_last_backward,
        recovers_after_an_abort,
        early_optimizer_trains_or_is_refused,
        keeps_the_first_replicas_buffers,
    ],
)
def test_two_replicas(ranks, check):
    ranks.run(2, check)


def test_bf16_with_experts(ranks):
    ranks.run(4, computes_in_bf16, 2)


def test_each_rank_reads_only_its_region(ranks):
    ranks.run(4, fills_from_a_source, 2, 2)


def test_foreach_and_fused_optimizers(ranks):
    ranks.run(4, takes_any_adam)


def test_refusals():
    mesh, model = make_mesh(), linears()
    with pytest.raises(StagecutError, match="zero=4"):
        chain_store(model, mesh, zero=4)
    with pytest.raises(StagecutError, match=r"meta device.*weights="):
        chain_store(linears().to("meta"), mesh)
    with pytest.raises(StagecutError, match=r"2\.bias is absent in the model but \(4,\)"):
        ParameterStore(linears(2), place(model, 1, pieces=(("0", "1", "2"),)), mesh)
    renormed = nn.Sequential(nn.Embedding(3, 4, max_norm=0.1))
    with pytest.raises(StagecutError, match=r"wrote to its parameter 0\.weight"):
        chain_step(chain_store(renormed, mesh, bf16=True), renormed, torch.tensor([1]))
    with pytest.raises(StagecutError, match="norm_type=0"):
        chain_store(model, mesh).clip_grad_norm_(1.0, 0)
