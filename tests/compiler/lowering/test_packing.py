"""The same programs serve every packing of a row, and give the untouched model's gradients for each."""

import functools
from unittest import mock

import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import stagecut as sc
from stagecut.compiler.program import Compilation
from stagecut.passes import BlockGrouping, LeafFusion, Recompute, StageAssignment
from tests.support.flash import flash_kernels, flash_model
from tests.support.layouts import Trial
from tests.support.models import tiny

LENGTH = 12


def packed(starts, with_bounds):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_bounds)
    sequences = torch.arange(3, 3 + LENGTH).tensor_split(sorted(starts))
    return collate([{"input_ids": each.tolist()} for each in sequences])


@functools.cache
def trial_for(with_bounds):
    passes = [LeafFusion(), BlockGrouping(), Recompute(), StageAssignment(2)]
    with flash_model("llama", num_hidden_layers=2) as model:
        trial = Trial(model, passes, packed({5}, with_bounds))
        # A row of one sequence needs no mask, and so has a program of its own.
        trial.step(sc.Microbatches([packed({5}, with_bounds), packed((), with_bounds)]))
    return trial


@settings(max_examples=20)
@given(st.sets(st.integers(1, LENGTH - 1), max_size=6), st.booleans())
def test_no_packing_is_lowered_again(starts, with_bounds):
    trial = trial_for(with_bounds)
    trial.pipe.zero_grad()
    trial.reference.zero_grad()
    with flash_kernels(), mock.patch.object(Compilation, "variant", side_effect=AssertionError("lowered")):
        trial.step(sc.Microbatches([packed(starts, with_bounds)]))


def test_blocks_that_are_given_the_bounds_are_traced_once():
    ir = sc.compile(tiny("llama"), example=packed({5}, True)).ir
    assert len({id(ir.info(node).call.body) for node in ir.find(role="block")}) == 1
