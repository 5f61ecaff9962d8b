"""What `extra` and an optimizer's options may hold."""

import json
import math
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.checkpoint.codec import encode, pack, unpack

atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
keys = st.integers() | st.sampled_from(["tensor", "dict", "1"]) | st.tuples(st.integers(), st.text())


def containers(items):
    mappings = st.dictionaries(keys, items)
    return st.lists(items) | st.lists(items).map(tuple) | mappings | mappings.map(OrderedDict)


@given(st.recursive(atoms | st.lists(keys).map(Counter), containers, max_leaves=12))
def test_values_keep_their_types_in_strict_json(value):
    json.dumps(encode(value, "extra"), allow_nan=False)
    assert repr(unpack(pack(value, "extra"))) == repr(value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.bool, torch.int64, torch.complex64])
def test_tensors_return_exactly(dtype):
    matrix = torch.arange(12).view(3, 4).to(dtype)
    tensors = [
        matrix,
        matrix.T,
        matrix[1, 2],
        matrix[:1, 1],
        matrix[:0],
        matrix[0].expand(2, 4),
        matrix.conj(),
    ]
    torch.testing.assert_close(unpack(pack(tensors, "extra")), tensors, rtol=0, atol=0)


def test_numpy_values_sets_and_infinities_return():
    value = [np.float32(0.1), np.arange(6).reshape(2, 3).T, {1, 2}, torch.Size([2]), -math.inf]
    assert repr(unpack(pack(value, "extra"))) == repr(value)


@pytest.mark.parametrize("value", [print, object(), np.array([None]), torch.eye(2).to_sparse()])
def test_anything_else_is_refused_by_its_path(value):
    with pytest.raises(
        StagecutError, match=r"extra\['loader'\]\[1\] is a \w+, which a checkpoint cannot hold"
    ):
        pack({"loader": [0, value]}, "extra")
