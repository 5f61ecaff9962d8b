"""Compile an unmodified PyTorch model into a pipeline-, expert- and ZeRO-parallel training job."""

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.fx_pass import FxPass
from stagecut.compiler.ir import IR
from stagecut.compiler.pass_manager import Pass
from stagecut.compiler.placement import ParameterInfo
from stagecut.compiler.plan import Plan
from stagecut.compiler.program import Program
from stagecut.compiler.target import Target
from stagecut.compiling import compile
from stagecut.pipeline import Pipeline
from stagecut.runtime.batches import Microbatches
from stagecut.runtime.optim import Muon

__all__ = [
    "IR",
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
]
