from dataclasses import replace
from unittest import mock

import stagecut as sc
from stagecut.compiler import info
from stagecut.compiler.ir import shape_inference
from tests.passes.tensor_parallel.cases import batch, build, passes


def facts(ir):
    nodes = [*ir.graph.nodes, *ir.inside(ir.find(role="block")[0]).nodes]
    return [(each.value, each.effects, each.cost, each.saves) for each in map(info, nodes)]


def test_an_operation_that_was_traced_before_gets_the_same_shape_effects_and_cost():
    case, inference = "fused projections", shape_inference.Inference
    first = sc.compile(build(case), passes(sequence=True), example=batch(case))._compilation

    def again(target):
        with mock.patch.object(inference, "_trace", autospec=True, side_effect=inference._trace) as traced:
            return facts(first.for_target(target, first.example).ir), traced.call_count

    other = replace(first.target, device="cuda")
    (same, few), (elsewhere, _) = again(first.target), again(other)
    with mock.patch.object(shape_inference, "signature", return_value=None):
        (fresh, many), (fresh_elsewhere, _) = again(first.target), again(other)
    assert (same, elsewhere) == (fresh, fresh_elsewhere)
    assert same != elsewhere
    assert few < many / 2
