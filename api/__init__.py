"""Compile an unmodified PyTorch model into a parallel training job."""

from typing import TYPE_CHECKING, Any

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.hardware.cluster import Cluster
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.model.placement import ParameterInfo
from stagecut.compiler.plan.plan import Plan
from stagecut.compiler.program import Program
from stagecut.compiler.rewrite.fx_pass import FxPass
from stagecut.compiler.rewrite.pass_manager import Pass
from stagecut.compiler.target import Target
from stagecut.compiling import compile
from stagecut.pipeline import Pipeline
from stagecut.runtime.batches import Microbatches
from stagecut.runtime.optim import Muon
from stagecut.searching.finder import search

if TYPE_CHECKING:
    from stagecut.trainer.trainer import Trainer as Trainer
    from stagecut.trainer.trainer import pipelined as pipelined

__all__ = [
    "IR",
    "Cluster",
    "FxPass",
    "Microbatches",
    "Muon",
    "ParameterInfo",
    "Pass",
    "Pipeline",
    "Plan",
    "Program",
    "StagecutError",
    "Target",
    "compile",
    "search",
]


def __getattr__(name: str) -> Any:
    """These two import transformers, which is optional."""
    if name not in ("Trainer", "pipelined"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stagecut.trainer import trainer

    return getattr(trainer, name)
