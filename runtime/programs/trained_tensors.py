"""Notices that a tensor which is no parameter begins to train. Ranks do not sum its gradient."""

import torch

from stagecut.compiler.graph.state_names import outside_name
from stagecut.compiler.lowering.script import Script


class TrainedTensors:
    def __init__(self, script: Script) -> None:
        roles = {role: line for line in script.lines for role in line.inputs if not role.requires_grad}
        lasting = {
            role.name or outside_name(role.outside): line.site[1]
            for role, line in roles.items()
            if role.dtype.is_floating_point and role.name not in script.weights
            if role.name or (role.outside is not None and not role.given)
        }
        self._lasting = [(find, source) for name, source in lasting.items() if (find := script.finder(name))]

    def problem(self) -> str | None:
        for find, source in self._lasting:
            if isinstance(tensor := find(), torch.Tensor) and tensor.requires_grad and tensor.is_leaf:
                return f"a tensor that is no parameter has begun to require a gradient ({source})"
        return None
