"""Builds what this rank lends to its graphs and overrides."""

from stagecut.compiler.execution.environment import Environment
from stagecut.compiler.execution.lockstep import AllRanks
from stagecut.compiler.execution.ranks import OwnRank
from stagecut.compiler.program import Compilation
from stagecut.runtime.backward.weight_gradients import WeightGradients
from stagecut.runtime.experts.partitioned import PartitionedExperts
from stagecut.runtime.job.mesh import Mesh


def environment_of(
    compilation: Compilation, mesh: Mesh, weight_gradients: WeightGradients, experts: PartitionedExperts
) -> Environment:
    model, placement = compilation.model, compilation.placement
    ranks = (
        AllRanks(placement.axes, placement.layouts, model, mesh.device)
        if mesh.alone
        else OwnRank(placement.axes, mesh, experts)
    )
    return Environment(model, mesh.device, compilation.ir.overrides, weight_gradients, ranks)
