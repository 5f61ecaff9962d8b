"""An optimizer's state and options by parameter name, so that any layout can take them back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.checkpoint.codec import DTYPES, decode, encode
from stagecut.runtime.checkpoint.parts import Part
from stagecut.runtime.sharding.regions import Selection
from stagecut.runtime.sharding.shard import Shard

#: These belong to the running job: its tensors, and the kernels that suit its device.
_LIVE_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
#: The scalars that torch's optimizers keep. Only the name tells them from a 0-d parameter's moments.
_HOST_SCALARS = ("step", "mu_product")
_DEVICE_SCALARS = ("eta", "mu")
_WAY_OUT = "Build the optimizer as the saved run did, or load without it to take only the weights."


def describe_optimizer(
    optimizer: Optimizer, shards: Mapping[str, Shard]
) -> tuple[dict[str, Any], list[Part]]:
    """This rank's record for `merge_optimizers`, and the state tensors that it writes."""
    groups, parameters = [], {}
    parts: list[Part] = []
    for position, (group, members) in enumerate(_members(optimizer, shards)):
        options = {key: group[key] for key in sorted(group) if key not in _LIVE_OPTIONS}
        groups.append(encode(options, f"optimizer.param_groups[{position}]"))
        for shard in members:
            if shard.owned is None or (shard.info.numel and not shard.owned.numel):
                continue
            name, moments, others = shard.info.name, {}, {}
            for key, value in optimizer.state.get(shard.parameter, {}).items():
                if _is_per_element(key, value, shard):
                    # None follows the parameter's dtype, should the next run use another.
                    moments[key] = None if value.dtype == shard.parameter.dtype else str(value.dtype)
                    parts += Part.owned(_key(name, key), value, shard)
                else:
                    _require_divisible(key, value, shard)
                    others[key] = value
            parameters[name] = {
                "group": position,
                "moments": moments,
                "others": [_first_row(shard), encode(others, f"optimizer.state[{name}]")],
            }
    return {"class": type(optimizer).__name__, "groups": groups, "parameters": parameters}, parts


def merge_optimizers(records: Sequence[dict[str, Any] | None]) -> dict[str, Any] | None:
    """One record of all ranks'. A rank with nothing to train may have no optimizer."""
    if not any(records):
        return None
    options: list[Any] = []
    groups_by_rank, parameters = [], {}
    for record in records:
        groups = record["groups"] if record else []
        for group in groups:
            if group not in options:
                options.append(group)
        groups_by_rank.append([options.index(group) for group in groups])
        for name, entry in record["parameters"].items() if record else ():
            if name not in parameters:
                shared = {"class": record and record["class"], "options": groups_by_rank[-1][entry["group"]]}
                parameters[name] = {**shared, "moments": {}, "others": []}
            parameters[name]["moments"].update(entry["moments"])
            parameters[name]["others"].append(entry["others"])
    for entry in parameters.values():
        # Runs of rows with equal values: one, unless some experts of a stack took fewer steps.
        runs = sorted(entry["others"], key=lambda run: run[0])
        entry["others"] = [run for at, run in enumerate(runs) if at == 0 or run[1] != runs[at - 1][1]]
    return {"options": options, "groups_by_rank": groups_by_rank, "parameters": parameters}


class OptimizerLoad:
    """Checks a saved optimizer against a live one, which stays as it is until `apply`."""

    def __init__(
        self, optimizer: Optimizer, shards: Mapping[str, Shard], saved: dict[str, Any] | None, saved_rank: int
    ) -> None:
        if saved is None:
            raise StagecutError(
                "The checkpoint was saved without an optimizer. Load without one to take only the weights."
            )
        self._optimizer, self._saved = optimizer, saved
        self._options: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._states: list[tuple[torch.Tensor, dict[str, Any]]] = []
        #: To be filled from storage before `apply`.
        self.parts: list[Part] = []

        groups = _members(optimizer, shards)
        self._require_same_parameters({shard.info.name for _, members in groups for shard in members}, shards)
        by_rank = saved["groups_by_rank"]
        alike = [each for each in [by_rank[saved_rank], *by_rank] if len(each) == len(groups)]
        for position, (group, members) in enumerate(groups):
            # A group that is empty here has no name to go by, but a scheduler still reads its rate.
            if members or alike:
                index = self._options_of(members) if members else alike[0][position]
                self._options.append((group, decode(saved["options"][index])))
            self._states += [(shard.parameter, self._state_of(shard, group)) for shard in members]

    def apply(self) -> None:
        for group, options in self._options:
            for key, value in options.items():
                if isinstance(group.get(key), torch.Tensor):
                    group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
                else:
                    group[key] = value
        for parameter, state in self._states:
            self._optimizer.state.pop(parameter, None)
            if state:
                self._optimizer.state[parameter] = state

    def _require_same_parameters(self, live: set[str], shards: Mapping[str, Shard]) -> None:
        kind = type(self._optimizer).__name__
        for name in shards:
            entry = self._saved["parameters"].get(name)
            if (entry is not None) != (name in live):
                has, lacks = ("saved", "given") if entry else ("given", "saved")
                raise StagecutError(
                    f"The {has} optimizer has {name} and the {lacks} one does not. {_WAY_OUT}"
                )
            if entry and entry["class"] != kind:
                raise StagecutError(f"The saved optimizer is {entry['class']}, not {kind}. {_WAY_OUT}")

    def _options_of(self, members: list[Shard]) -> int:
        names = {self._saved["parameters"][shard.info.name]["options"]: shard.info.name for shard in members}
        if len(names) > 1:
            first, second, *_ = names.values()
            raise StagecutError(
                f"{first} and {second} are in one parameter group, but were saved with different options. "
                f"{_WAY_OUT}"
            )
        return next(iter(names))

    def _state_of(self, shard: Shard, group: dict[str, Any]) -> dict[str, Any]:
        name, parameter = shard.info.name, shard.parameter
        entry, live = self._saved["parameters"][name], self._optimizer.state.get(parameter, {})
        state = decode([values for row, values in entry["others"] if row <= _first_row(shard)][-1])
        for key, value in state.items():
            _require_divisible(key, value, shard)
            on_host = key in _HOST_SCALARS and not (group.get("fused") or group.get("capturable"))
            if isinstance(value, torch.Tensor) and not on_host:
                state[key] = value.to(parameter.device)
        for key, dtype_name in entry["moments"].items():
            dtype = DTYPES[dtype_name] if dtype_name else parameter.dtype
            # Loading over the live tensors keeps one copy of the state in memory.
            reusable = _is_per_element(key, live.get(key), shard) and live[key].dtype == dtype
            state[key] = live[key] if reusable else torch.zeros_like(parameter.detach(), dtype=dtype)
            self.parts += Part.held(_key(name, key), state[key], shard)
        return state


def _members(optimizer: Optimizer, shards: Mapping[str, Shard]) -> list[tuple[dict[str, Any], list[Shard]]]:
    if not isinstance(optimizer, Optimizer):
        raise StagecutError(
            f"optimizer is a {type(optimizer).__name__}. Pass one torch.optim.Optimizer, or None; "
            "a scheduler's state_dict() goes in extra."
        )
    by_identity = {id(shard.parameter): shard for shard in shards.values()}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if id(parameter) not in by_identity:
                raise StagecutError(
                    f"The optimizer holds a tensor of shape {tuple(parameter.shape)} that is not one of this "
                    "pipeline's parameters. Build it from pipe.parameters(), after the Pipeline."
                )
    return [(group, [by_identity[id(each)] for each in group["params"]]) for group in optimizer.param_groups]


def _is_per_element(key: str, value: object, shard: Shard) -> bool:
    if not isinstance(value, torch.Tensor) or value.shape != shard.parameter.shape:
        return False
    return value.dim() > 0 or key not in _HOST_SCALARS + _DEVICE_SCALARS


def _require_divisible(key: str, value: object, shard: Shard) -> None:
    if (
        isinstance(value, torch.Tensor)
        and value.dim() > 0
        and shard.held != Selection.whole(shard.info.shape)
    ):
        raise StagecutError(
            f"The optimizer's {key!r} for {shard.info.name} has shape {tuple(value.shape)}, not the "
            f"parameter's {shard.info.shape}, so it cannot be divided as the parameter is. "
            "Use an element-wise optimizer, or a layout that keeps it whole."
        )


def _first_row(shard: Shard) -> int:
    return min((each.start for rows in shard.held.ranges[:1] for each in rows), default=0)


def _key(name: str, state_key: str) -> str:
    return f"optimizer/{name}/{state_key}"
