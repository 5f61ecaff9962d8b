import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import fx

from stagecut.compiler.execution.codegen import call_method, failed_nodes, generate, read_attribute

CPU = torch.device("cpu")
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just(...) | st.binary()
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text(), inner, max_size=3)
        | st.builds(slice, inner, inner)
    ),
    max_leaves=8,
)
NAMES = st.text() | st.sampled_from(["class", "x", "ﬁ", "a=1", "x; raise", "{calls}", "__debug__"])


def nodes(count):
    graph = fx.Graph()
    return [graph.placeholder("x") for _ in range(count)]


@given(st.lists(VALUES, max_size=3), st.dictionaries(NAMES, VALUES, max_size=3))
def test_arguments_arrive_as_they_were_given(args, kwargs):
    (node,) = nodes(1)
    run = generate([], [(node, lambda *a, **k: (list(a), k), (args, kwargs))], node, CPU)
    assert repr(run()) == repr((args, kwargs))


@given(NAMES)
def test_names_stay_text(name):
    class Echo:
        def __getattribute__(self, name):
            return lambda: name

    holder, read, called = nodes(3)
    statements = [(read, read_attribute, ((holder, name), {})), (called, call_method, ((name, holder), {}))]
    attribute, result = generate([holder], statements, (read, called), CPU)(Echo())
    assert attribute() == result == name


def test_a_value_is_freed_after_its_last_use_and_a_failure_names_its_node():
    first, second, third = nodes(3)
    second.args, references = (first,), []

    def fail():
        raise ValueError(references[0]())

    statements = [
        (first, torch.ones, ((1,), {})),
        (second, lambda each: references.append(weakref.ref(each)), ((first,), {})),
        (third, fail, ((), {})),
    ]
    with pytest.raises(ValueError, match="None") as caught:
        generate([], statements, third, CPU)()
    assert list(failed_nodes(caught.value)) == [third]
