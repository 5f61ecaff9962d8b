"""Muon for whole matrices and AdamW for the rest, as one optimizer over a pipeline's shards."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch.optim.adamw import adamw

from stagecut.compiler.errors import StagecutError, require_choice, require_count
from stagecut.compiler.model.placement import ParameterInfo
from stagecut.runtime.job.agreement import any_rank, gather_objects
from stagecut.runtime.job.failures import FailureWatch
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.optim.assignment import Holding, Matrix, MatrixTask, plan_rounds
from stagecut.runtime.optim.exchange import transform_whole
from stagecut.runtime.sharding.shard import Shard, local_part

_MATRICES, _OTHER_MATRICES, _VECTORS = range(3)
_RATE_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
_RATE_FACTORS[None] = _RATE_FACTORS["original"]


class ShardedModel(Protocol):
    """What Muon needs of a Pipeline."""

    @property
    def _shards(self) -> Mapping[str, Shard]: ...

    @property
    def _mesh(self) -> Mesh: ...

    @property
    def _watch(self) -> FailureWatch: ...

    def parameter_info(self) -> Mapping[str, ParameterInfo]:
        """Every parameter of the whole model, in the same order on all ranks."""


class Muon(torch.optim.Optimizer):
    """Muon for hidden matrices and each expert's own; AdamW for all other parameters.

    Every rank must build it and call `step`. The options without a prefix are those of
    `torch.optim.Muon`. The parameter groups are the same on every rank: Muon's matrices; embeddings,
    heads and routers; vectors. `rules` has the whole model's names under "muon", "adamw" and "frozen".
    """

    def __init__(
        self,
        pipe: ShardedModel,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        adamw_lr: float | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float | None = None,
        vector_weight_decay: float | None = None,
    ) -> None:
        if not hasattr(pipe, "parameter_info"):
            raise StagecutError(
                f"Muon takes the Pipeline, not a {type(pipe).__name__}, since it needs whole shapes. "
                "Use Muon(pipe, lr=...)."
            )
        adamw_lr = lr if adamw_lr is None else adamw_lr
        adamw_weight_decay = weight_decay if adamw_weight_decay is None else adamw_weight_decay
        vector_weight_decay = adamw_weight_decay if vector_weight_decay is None else vector_weight_decay
        _require_below(math.inf, lr=lr, weight_decay=weight_decay, eps=eps, adamw_lr=adamw_lr)
        _require_below(math.inf, adamw_eps=adamw_eps, adamw_weight_decay=adamw_weight_decay)
        _require_below(math.inf, vector_weight_decay=vector_weight_decay)
        _require_length(ns_coefficients=(ns_coefficients, 3), adamw_betas=(adamw_betas, 2))
        _require_below(1, momentum=momentum, **{f"adamw_betas[{i}]": adamw_betas[i] for i in (0, 1)})
        require_count("ns_steps", ns_steps, most=99)
        require_choice("adjust_lr_fn", adjust_lr_fn, _RATE_FACTORS)

        self._mesh, self._shards, self._watch = pipe._mesh, dict(pipe._shards), pipe._watch
        infos = pipe.parameter_info()
        self._matrices = [info for info in infos.values() if _group_of(info) == _MATRICES]
        for info in self._matrices:
            if info.dtype.is_complex:
                raise StagecutError(f"Muon cannot update {info.name}, which is complex. Use AdamW.")
        with self._watch.guard():
            self._holdings, trained = _survey(self._shards, self._mesh)
        self._planned: tuple[list[bool], list[list[MatrixTask]]] = ([], [])
        self.rules: dict[str, list[str]] = {"muon": [], "adamw": [], "frozen": []}
        for name, info in infos.items():
            rule = "muon" if _group_of(info) == _MATRICES else "adamw"
            self.rules[rule if name in trained else "frozen"].append(name)
        self._elements = {rule: sum(infos[name].numel for name in of) for rule, of in self.rules.items()}

        rest = {"rule": "adamw", "lr": adamw_lr, "betas": tuple(adamw_betas), "eps": adamw_eps}
        groups: list[dict[str, Any]] = [
            {
                "rule": "muon",
                "nesterov": nesterov,
                "ns_coefficients": tuple(ns_coefficients),
                "eps": eps,
                "ns_steps": ns_steps,
                "adjust_lr_fn": adjust_lr_fn,
            },
            {**rest, "weight_decay": adamw_weight_decay},
            {**rest, "weight_decay": vector_weight_decay},
        ]
        for index, group in enumerate(groups):
            group["params"] = [s.parameter for s in self._shards.values() if _group_of(s.info) == index]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    def report(self) -> str:
        """How many tensors and values of the whole model each rule got."""
        return "\n".join(
            f"{rule}: {len(names)} tensors, {self._elements[rule]:,} parameters"
            for rule, names in self.rules.items()
            if names or rule != "frozen"
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) > _VECTORS:
            raise StagecutError("Muon already has all of the pipeline's parameters. Use a second optimizer.")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_adamw(self.param_groups[_OTHER_MATRICES])
        self._step_adamw(self.param_groups[_VECTORS])
        with self._watch.guard():
            self._step_muon(self.param_groups[_MATRICES])
        # Writing to a DTensor's local data does not count as a change to the DTensor.
        torch.autograd.graph.increment_version(
            [shard.parameter for shard in self._shards.values() if shard.parameter.grad is not None]
        )
        return loss

    def _step_adamw(self, group: dict[str, Any]) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter].update(
                    step=torch.zeros((), dtype=torch.float32, device="cpu"),
                    exp_avg=torch.zeros_like(parameter),
                    exp_avg_sq=torch.zeros_like(parameter),
                )
        adamw(
            [local_part(parameter) for parameter in parameters],
            [local_part(parameter.grad).to_dense() for parameter in parameters],
            [local_part(self.state[parameter]["exp_avg"]) for parameter in parameters],
            [local_part(self.state[parameter]["exp_avg_sq"]) for parameter in parameters],
            [],
            [self.state[parameter]["step"] for parameter in parameters],
            has_complex=any(parameter.is_complex() for parameter in parameters),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _step_muon(self, group: dict[str, Any]) -> None:
        lr, momentum = float(group["lr"]), group["momentum"]
        active = self._agree_on_gradients()
        for info, has_gradient in zip(self._matrices, active, strict=True):
            if has_gradient and info.name in self._shards:
                self._advance_momentum(self._shards[info.name].parameter, momentum)

        def direction(matrix: Matrix) -> torch.Tensor:
            parameter = self._shards[matrix.name].parameter
            average = self._slice(self.state[parameter]["momentum_buffer"], matrix)
            if not group["nesterov"]:
                return average
            if parameter.grad is None:
                return average * momentum
            return self._slice(parameter.grad, matrix).lerp(average, momentum)

        def transform(whole: torch.Tensor) -> torch.Tensor:
            return orthogonalize(whole, group["ns_coefficients"], group["ns_steps"], group["eps"])

        rate_factor = _RATE_FACTORS[group["adjust_lr_fn"]]
        for tasks in self._rounds(active):
            for matrix, update in transform_whole(tasks, direction, transform, torch.bfloat16, self._mesh):
                weight = self._slice(self._shards[matrix.name].parameter, matrix)
                weight.mul_(1 - lr * group["weight_decay"])
                weight.add_(update.to(weight.device), alpha=-lr * rate_factor(matrix.rows, matrix.columns))

    def _agree_on_gradients(self) -> list[bool]:
        """Which matrices have a gradient on any rank. It runs on the host, so no GPU is waited for."""
        present = {name for name, shard in self._shards.items() if shard.parameter.grad is not None}
        return any_rank([info.name in present for info in self._matrices], self._mesh.host_group)

    def _advance_momentum(self, parameter: torch.Tensor, momentum: float) -> None:
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        if parameter.grad is None:
            local_part(state["momentum_buffer"]).mul_(momentum)
        else:
            local_part(state["momentum_buffer"]).lerp_(local_part(parameter.grad), 1 - momentum)

    def _rounds(self, active: list[bool]) -> list[list[MatrixTask]]:
        if self._planned[0] != active:
            infos = [info for info, has_gradient in zip(self._matrices, active, strict=True) if has_gradient]
            rounds = plan_rounds(infos, self._holdings)
            own = [[task for task in tasks if self._mesh.rank in task.holders] for tasks in rounds]
            self._planned = active, own
        return self._planned[1]

    def _slice(self, tensor: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        local = local_part(tensor)
        if matrix.expert is None:
            return local
        return local[self._shards[matrix.name].held.place_of(matrix.expert)]


def orthogonalize(
    matrix: torch.Tensor, coefficients: tuple[float, float, float], steps: int, eps: float
) -> torch.Tensor:
    """Pushes the singular values towards 1 with a quintic Newton-Schulz iteration. Overwrites `matrix`."""
    linear, cubic, quintic = coefficients
    tall = matrix.size(0) > matrix.size(1)
    wide = matrix.T if tall else matrix
    wide.div_(wide.norm().clamp(min=eps))
    for _ in range(steps):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if tall else wide


def _group_of(info: ParameterInfo) -> int:
    if len(info.shape) - info.stacked < 2 or info.role == "vector":
        return _VECTORS
    return _MATRICES if info.role in ("matrix", "expert") else _OTHER_MATRICES


def _survey(shards: Mapping[str, Shard], mesh: Mesh) -> tuple[dict[str, list[Holding]], set[str]]:
    """Who holds what of each parameter, and which parameters are trained."""
    own = [
        (
            name,
            Holding(mesh.rank, shard.held, bool(shard.owned and shard.owned.numel)),
            shard.parameter.requires_grad,
        )
        for name, shard in shards.items()
    ]
    by_rank = gather_objects(own, mesh.host_group)
    holdings: dict[str, list[Holding]] = {}
    for entries in by_rank:
        for name, holding, _ in entries:
            holdings.setdefault(name, []).append(holding)
    return holdings, {name for entries in by_rank for name, _, trained in entries if trained}


def _require_below(limit: float, **options: Any) -> None:
    for option, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < limit:
            bound = "" if math.isinf(limit) else f" and below {limit}"
            raise StagecutError(f"{option}={value!r} is not valid. Use a number of at least 0{bound}.")


def _require_length(**options: tuple[Any, int]) -> None:
    for option, (value, length) in options.items():
        if not isinstance(value, tuple | list) or len(value) != length:
            raise StagecutError(f"{option}={value!r} is not valid. Use {length} numbers.")
