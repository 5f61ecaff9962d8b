"""Expert parallelism: tokens travel to the ranks that hold their experts, and the results travel back."""

from stagecut.runtime.experts.distribute import distribute_experts

__all__ = ["distribute_experts"]
