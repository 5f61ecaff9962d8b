"""The pass API: all that a pass may import, besides `stagecut.compiler.schedules`. See docs/pass-api.md."""

from stagecut.compiler.collectives.functions import (
    PerRank,
    all_gather,
    all_reduce,
    all_to_all,
    reduce_scatter,
    replicate,
    scatter,
)
from stagecut.compiler.cost.estimates import Estimator, Prediction
from stagecut.compiler.cost.measuring import measure_groups
from stagecut.compiler.errors import (
    BudgetError,
    StagecutError,
    near_matches,
    printable,
    require_choice,
    require_count,
)
from stagecut.compiler.graph.dataflow import Flow
from stagecut.compiler.graph.groups import Group
from stagecut.compiler.graph.nodes import Cost, info, is_under, specs
from stagecut.compiler.graph.primitives import RuntimeDevice, set_item, tensor_inputs
from stagecut.compiler.ir.cutting import Partition
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.ir.patterns import operation_name
from stagecut.compiler.ir.selectors import Selector, ancestors, as_selectors
from stagecut.compiler.model.axes import Axis
from stagecut.compiler.model.layouts import ParameterLayout
from stagecut.compiler.model.moe_tokens import TokenTrials
from stagecut.compiler.plan.saved import saved_partition
from stagecut.compiler.plan.text import short_bytes
from stagecut.compiler.private.modules import has_hooks
from stagecut.compiler.rewrite.pass_manager import Pass
from stagecut.compiler.structure import flatten, unflatten

__all__ = [
    "IR",
    "Axis",
    "BudgetError",
    "Cost",
    "Estimator",
    "Flow",
    "Group",
    "ParameterLayout",
    "Partition",
    "Pass",
    "PerRank",
    "Prediction",
    "RuntimeDevice",
    "Selector",
    "StagecutError",
    "TokenTrials",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "ancestors",
    "as_selectors",
    "flatten",
    "has_hooks",
    "info",
    "is_under",
    "measure_groups",
    "near_matches",
    "operation_name",
    "printable",
    "reduce_scatter",
    "replicate",
    "require_choice",
    "require_count",
    "saved_partition",
    "scatter",
    "set_item",
    "short_bytes",
    "specs",
    "tensor_inputs",
    "unflatten",
]
