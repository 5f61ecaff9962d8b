"""Sparse and conjugated tensors, and a step that one of torch's tools watches."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import stagecut as sc
from tests.support.layouts import passes_for
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same, gradients, reference_step, split
from tests.support.plain import WIDTH, Stack, rows


def start(model, stages, batch, cuts=None, **options):
    passes = passes_for(stages, cuts=cuts) if cuts else passes_for(stages)
    return sc.Pipeline(sc.compile(model, passes, example=batch), microbatches=2, **options)


def real(tensors):
    return {
        name: torch.view_as_real(each.resolve_conj()) if each.is_complex() else each
        for name, each in tensors.items()
    }


def check_step(pipe, reference):
    pipe.train_step(rows())
    reference_step(reference, split(rows(), 2))
    assert_same(real(pipe.full_gradients()), real(gradients(reference)))


class Graph(Stack):
    def __init__(self, layout, diagonal=1):
        super().__init__(2)
        edges = torch.ones(WIDTH, WIDTH, device="cpu").triu(diagonal) / WIDTH
        self.register_buffer("edges", edges.to_sparse(layout=getattr(torch, layout)))

    def run(self, x):
        for block in self.blocks:
            x = torch.sparse.mm(self.edges, block(x).t()).t()
        return x


def keep_a_sparse_buffer(layout, folder):
    rank = dist.get_rank() if dist.is_initialized() else 0
    pipe, reference = start(Graph(layout, 1 + rank), 2, rows()), Graph(layout)
    check_step(pipe, reference)
    pipe.save(folder)
    with pytest.raises(sc.StagecutError, match=r"edges is a sparse buffer.*persistent=False"):
        pipe.save_pretrained(folder / "export")
    for diagonal in (0, 5):
        with torch.device("meta"):
            model = Graph(layout, diagonal)
        resumed = start(model, 1, rows(), seed=0)
        resumed.load(folder)
        edges = resumed.full_state_dict()["edges"]
        assert edges.layout == reference.edges.layout
        assert edges.to_dense().equal(reference.edges.to_dense())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
def test_a_sparse_buffer_is_trained_with_saved_and_loaded(ranks, tmp_path, layout):
    keep_a_sparse_buffer(layout, tmp_path / "alone")
    ranks.run(2, keep_a_sparse_buffer, layout, tmp_path / "ranks")


class Conjugating(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))

    def forward(self, x):
        return (x.conj() * self.weight.conj()).conj()


class Spectral(Stack):
    def __init__(self):
        super().__init__(2, Conjugating)

    def forward(self, x, y=None):
        first = self.blocks[0](torch.fft.fft(self.embed(x)))
        last = self.blocks[1](first)
        return last if y is None else (self.head(last.imag) - y).square().mean()


def conjugate(stages, zero=0):
    pipe, reference = start(Spectral(), stages, rows(), ["blocks.1"] * (stages - 1), zero=zero), Spectral()
    for _ in range(2):
        check_step(pipe, reference)
    torch.testing.assert_close(pipe(rows()[:1]), reference(rows()[0]))


def test_conjugated_values_and_gradients_reach_other_ranks(ranks):
    conjugate(2)
    for layout in [(2,), (1,), (1, 2)]:
        ranks.run(2, conjugate, *layout)


class Scoring(Stack):
    def forward(self, x):
        return self.head(self.run(self.embed(x)))[:, 0]


def score_one_row():
    batch = rows(1)[:1]
    torch.testing.assert_close(start(Scoring(2), 2, batch)(batch), Scoring(2)(*batch))


def test_an_output_of_one_element_reaches_other_ranks_whatever_its_stride(ranks):
    ranks.run(2, score_one_row)


class SparseAcross(Stack):
    def run(self, x):
        edges = torch.sparse_coo_tensor(
            torch.arange(WIDTH).expand(2, -1), x[0], (WIDTH, WIDTH), check_invariants=False
        )
        return torch.sparse.mm(edges, super().run(x).t()).t()


def send_a_sparse_value():
    check_step(start(SparseAcross(2), 2, rows()), SparseAcross(2))


def test_a_sparse_value_crosses_a_cut_in_one_process_and_is_refused_between_ranks(ranks):
    send_a_sparse_value()
    with pytest.raises(sc.StagecutError, match="A sparse tensor would go from piece 0 to piece 1"):
        ranks.run(2, send_a_sparse_value)


def count_flops(stages):
    reference, batch = tiny("llama", num_hidden_layers=2), batch_for("llama")
    with FlopCounterMode(display=False) as ours:
        pipe = start(tiny("llama", num_hidden_layers=2), stages, batch)
        pipe.train_step(batch)
    pipe.train_step(batch)
    with FlopCounterMode(display=False) as plain:
        reference_step(reference, split(batch, 2))
    reference_step(reference, split(batch, 2))
    assert_same(pipe.full_gradients(), gradients(reference))
    # Rotary tables are made once for each stage, not for each microbatch.
    assert sum(pipe.gather(ours.get_total_flops())) == pytest.approx(plain.get_total_flops(), rel=1e-3)


def test_a_flop_counter_sees_the_step_and_not_its_lowering(ranks):
    count_flops(1)
    ranks.run(2, count_flops, 2)
