"""The passes that come with stagecut. They use only what users' passes get."""

from stagecut.passes.block_grouping import BlockGrouping
from stagecut.passes.compile_blocks import CompileBlocks
from stagecut.passes.context_parallel.context_parallel import ContextParallel
from stagecut.passes.division.kernels import KernelRule
from stagecut.passes.expert_load import ExpertLoad
from stagecut.passes.expert_partition import ExpertPartition
from stagecut.passes.fuse_kernels.fuse_kernels import FuseKernels
from stagecut.passes.fused_loss.fused_loss import FusedLoss
from stagecut.passes.leaf_fusion import LeafFusion
from stagecut.passes.offload import Offload
from stagecut.passes.recompute.recompute import Recompute
from stagecut.passes.stage_assignment.stage_assignment import StageAssignment
from stagecut.passes.tensor_parallel.tensor_parallel import TensorParallel

__all__ = [
    "BlockGrouping",
    "CompileBlocks",
    "ContextParallel",
    "ExpertLoad",
    "ExpertPartition",
    "FuseKernels",
    "FusedLoss",
    "KernelRule",
    "LeafFusion",
    "Offload",
    "Recompute",
    "StageAssignment",
    "TensorParallel",
]
