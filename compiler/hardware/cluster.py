"""`Cluster`: the machines to plan for."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagecut.compiler.errors import StagecutError, near_matches, require_count
from stagecut.compiler.hardware.machines import Machine
from stagecut.compiler.hardware.presets import MACHINES, PRESETS

RATES = tuple(name for name in Machine._fields if name not in ("name", "device", "ranks_per_node"))
_MAY_BE_ZERO = ("idle_elements", "node_latency", "network_latency", "operation_seconds", "overhead")
_FILE_VERSION = 1
_MAX_FILE_BYTES = 1 << 20
_MAX_RANKS = 1 << 20
#: Beyond any machine, and small enough that no time which follows from it overflows.
_MAX_RATE = 1e30


@dataclass(frozen=True, init=False, repr=False)
class Cluster:
    """`nodes` alike hosts with `gpus_per_node` GPUs each.

    `name` is a preset, such as "H100-80GB", or a file from `stagecut calibrate`. A preset has one node of
    eight GPUs, and a file the machines that it measured. Further keywords replace single rates, as in
    `network_bandwidth=25e9`.
    """

    nodes: int
    #: The rates of one GPU and its links.
    machine: Machine

    def __init__(
        self,
        name: str | os.PathLike[str],
        nodes: int | None = None,
        gpus_per_node: int | None = None,
        **rates: float,
    ) -> None:
        machine, found = _named(name)
        nodes = found if nodes is None else nodes
        gpus_per_node = machine.ranks_per_node if gpus_per_node is None else gpus_per_node
        require_count("nodes", nodes, _MAX_RANKS)
        require_count("gpus_per_node", gpus_per_node, _MAX_RANKS // nodes)
        object.__setattr__(self, "nodes", nodes)
        object.__setattr__(
            self, "machine", _with_rates(machine, rates)._replace(ranks_per_node=gpus_per_node)
        )

    @classmethod
    def _of(cls, machine: Machine, nodes: int) -> "Cluster":
        cluster = object.__new__(cls)
        vars(cluster).update(nodes=nodes, machine=machine)
        return cluster

    @property
    def name(self) -> str:
        return self.machine.name

    @property
    def device(self) -> str:
        return self.machine.device

    @property
    def gpus_per_node(self) -> int:
        return self.machine.ranks_per_node

    @property
    def world_size(self) -> int:
        return self.nodes * self.gpus_per_node

    def _with_ranks(self, ranks: int) -> "Cluster":
        """The same machines, as many as that job fills evenly."""
        per_node = max(each for each in range(1, self.gpus_per_node + 1) if ranks % each == 0)
        return self._of(self.machine._replace(ranks_per_node=per_node), ranks // per_node)

    def to_dict(self) -> dict[str, Any]:
        """Plain data. Written as JSON, it is a file that `Cluster` reads."""
        shape = {"device": self.device, "nodes": self.nodes, "gpus_per_node": self.gpus_per_node}
        rates = {name: getattr(self.machine, name) for name in RATES}
        return {"version": _FILE_VERSION, "name": self.name, **shape, **rates}

    def __repr__(self) -> str:
        preset = PRESETS.get(self.name, self.machine)
        rates = {name: getattr(self.machine, name) for name in RATES}
        given = "".join(f", {name}={rate:g}" for name, rate in rates.items() if rate != getattr(preset, name))
        return f"Cluster({self.name!r}, nodes={self.nodes}, gpus_per_node={self.gpus_per_node}{given})"


def _named(name: object) -> tuple[Machine, int]:
    """A preset may be named without its memory, where only one has that GPU."""
    if not isinstance(name, str | os.PathLike):
        raise StagecutError(f"A cluster's name is a string or a path, not a {type(name).__name__}.")
    wanted = str(name).upper()
    found = [each for key, each in PRESETS.items() if wanted in (key, key.partition("-")[0])]
    if len(found) == 1:
        return found[0], 1
    if os.path.isfile(path := os.path.expanduser(name)):
        return _read(Path(path))
    raise StagecutError(
        f"{str(name)!r} is neither a preset nor a file. Use one of {', '.join(PRESETS)}, or a file from "
        "`stagecut calibrate`."
    )


def _read(path: Path) -> tuple[Machine, int]:
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(_MAX_FILE_BYTES))
        if not isinstance(fields, dict) or fields.pop("version", None) != _FILE_VERSION:
            raise StagecutError(f'it has no "version": {_FILE_VERSION}.')
        name, device = fields.pop("name", None), fields.pop("device", None)
        if not isinstance(name, str) or device not in tuple(MACHINES):
            raise StagecutError('it needs a "name", and the "device" cpu or cuda.')
        nodes, per_node = fields.pop("nodes", 1), fields.pop("gpus_per_node", 8)
        require_count("nodes", nodes)
        require_count("gpus_per_node", per_node)
        if missing := [each for each in RATES if each not in fields]:
            raise StagecutError(f"it lacks {', '.join(missing)}.")
        return _with_rates(MACHINES[device], fields)._replace(name=name, ranks_per_node=per_node), nodes
    except (OSError, ValueError, RecursionError, StagecutError) as error:
        raise StagecutError(
            f"Cannot use {path} as a cluster: {str(error).rstrip('.')}. Mend it, or run `stagecut calibrate`."
        ) from error


def _with_rates(machine: Machine, rates: dict[str, Any]) -> Machine:
    for name, value in rates.items():
        if name not in RATES:
            raise StagecutError(f"A cluster has no rate {name!r}. {near_matches(name, RATES, 3)}")
        is_share, is_number = name.endswith("efficiency"), type(value) in (int, float)
        least = 0 if name in _MAY_BE_ZERO else 1e-3 if is_share else 1
        most = 1 if is_share else _MAX_RATE
        if not (is_number and least <= value <= most):
            kind = "share" if is_share else "finite number"
            raise StagecutError(f"{name}={value!r} is not valid. Use a {kind} from {least} to {most}.")
    return machine._replace(**rates)
