"""Partitions a model's experts with no pipeline around it."""

from stagecut.compiler.execution.environment import Environment
from stagecut.compiler.execution.ranks import OwnRank
from stagecut.compiler.ir.experts import add_overrides
from stagecut.compiler.ir.overrides import Overrides
from stagecut.compiler.model.overrides import install_overrides
from stagecut.runtime.experts.partitioned import PartitionedExperts


def exchange_tokens(model, layers, mesh):
    add_overrides(overrides := Overrides(), layers, "a test")
    ranks = OwnRank((), mesh, PartitionedExperts(model, layers, mesh))
    install_overrides(Environment(model, mesh.device, overrides, ranks=ranks))
