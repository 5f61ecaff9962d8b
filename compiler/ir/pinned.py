"""What a rerun of the passes for another shape or mode must keep."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stagecut.compiler.graph.nodes import Override
from stagecut.compiler.model.layouts import ParameterLayout


@dataclass(frozen=True)
class Pinned:
    piece_stages: tuple[int, ...]
    #: The piece of each group, by `Group.key`.
    pieces: Mapping[tuple[str, int], int]
    schedule: str
    #: The first run's `IR.decisions`.
    decisions: Mapping[str, Any]
    overrides: Mapping[str, tuple[Override, ...]]
    layouts: Mapping[str, ParameterLayout]
