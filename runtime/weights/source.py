"""Decides where each tensor's first value comes from, and refuses a model that cannot be filled."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

from stagecut.compiler.errors import StagecutError, printable
from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.model.placement import ParameterInfo
from stagecut.compiler.private.modules import forward_pre_hooks
from stagecut.runtime.job.agreement import broadcast_from_first, gather_objects
from stagecut.runtime.sharding.regions import Selection
from stagecut.runtime.weights.files import WeightFiles
from stagecut.runtime.weights.initialiser import UNWRITTEN_FIX, Initialiser
from stagecut.runtime.weights.meta_model import MetaModel, TensorSite
from stagecut.runtime.weights.steps import InitStep
from stagecut.runtime.weights.stored import Stored

_COMPARED_ROWS = 16
_MISSING = "missing. If they are new, such as a head or an adapter, add seed= to initialise them:"
_MISSHAPEN = "of another shape. Build the model with the checkpoint's sizes:"
_QUANTISED = "quantised, which cannot be trained. Use a checkpoint in fp32, bf16 or fp16:"
_UNTIED = "tied in the model but different in the checkpoint. Build the model untied:"


@dataclass(frozen=True)
class Checkpoint:
    """Weight files as one model sees them."""

    files: WeightFiles
    #: By the model's names.
    tensors: Mapping[str, Stored]
    #: The model's names whose stored parts cannot be put together, with the reason.
    broken: Mapping[str, str] = field(default_factory=dict)
    #: The model's names that checkpoints normally lack, and the keys that it normally has no use for.
    optional: Collection[str] = ()
    ignored: Collection[str] = ()


@dataclass(frozen=True)
class Initialisation:
    """How a model initialises itself."""

    steps: Sequence[InitStep]
    #: Sites that take another's weight when the model ties them.
    followers: Collection[str] = ()


class ModelSource:
    """A `WeightSource`. A tensor comes from the checkpoint, else from memory, else from the initialiser."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, ParameterInfo],
        checkpoint: Checkpoint | None,
        initialisation: Callable[[MetaModel], Initialisation],
        seed: int | None,
    ) -> None:
        _refuse_loose_tensors(model)
        meta_model = MetaModel(model)
        tensors: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
        buffers = dict(model.named_buffers(remove_duplicate=False))
        tensors.update(buffers)
        aliases: dict[str, Sequence[str]] = {name: info.aliases for name, info in parameters.items()}
        sharers: dict[int, list[str]] = {}
        for name, buffer in buffers.items():
            aliases[name] = sharers.setdefault(id(buffer), [])
            sharers[id(buffer)].append(name)

        self._files = checkpoint.files if checkpoint else None
        self._sites = {name: (meta_model.sites[name].shape, meta_model.sites[name].dtype) for name in aliases}
        self._stored: dict[str, Stored] = {}
        self._kept: dict[str, torch.Tensor] = {}
        wanted: dict[str, list[TensorSite]] = {}
        problems: dict[str, list[str]] = {}
        absent: list[str] = []
        for name, paths in aliases.items():
            site = meta_model.sites[name]
            copies = _copies(checkpoint, paths) if site.persistent else []
            if checkpoint and name in checkpoint.broken:
                problems.setdefault(_MISSHAPEN, []).append(f"{name} ({checkpoint.broken[name]})")
                continue
            if copies:
                self._stored[name] = copies[0]
                for kind, detail in _misfits(site, copies):
                    problems.setdefault(kind, []).append(f"{name} ({detail})")
                continue
            if checkpoint and site.persistent and not any(path in checkpoint.optional for path in paths):
                absent.append(name)
            if tensors[name].is_meta:
                wanted[name] = [meta_model.sites[path] for path in paths]
            else:
                self._kept[name] = tensors[name].detach()

        if checkpoint:
            missing = [name for name in absent if name in wanted and name in parameters and seed is None]
            if missing:
                problems[_MISSING] = missing
            self._check(checkpoint, problems)
        self._initialiser = _initialiser(meta_model, initialisation, wanted, seed or 0) if wanted else None
        if checkpoint:
            self._report(checkpoint, absent, aliases)

    def take_from_first_rank(self, host_group: dist.ProcessGroup) -> None:
        """Collective, for the tensors that stay as they are in memory: each rank drew its own."""
        for name, tensor in self._kept.items():
            if tensor.layout == torch.strided:
                value = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
                broadcast_from_first(value, host_group)
            else:
                value = gather_objects([] if host_group.rank() else [tensor.cpu()], host_group)[0][0]
            self._kept[name] = value.to(tensor.device)

    @torch.no_grad()
    def read_into(self, name: str, held: Selection, out: torch.Tensor) -> None:
        if held.numel == 0:
            return
        if name in self._stored:
            for region, view in held.views(out):
                self._stored[name].read(region, view)
        elif name in self._kept or self._initialiser is None:
            held.read(self._kept[name], out)
        else:
            held.read(self._initialiser.value(name), out)

    def buffer(self, name: str) -> torch.Tensor:
        if name in self._kept:
            return self._kept[name]
        shape, dtype = self._sites[name]
        out = torch.empty(shape, dtype=dtype, device="cpu")
        self.read_into(name, Selection.whole(shape), out)
        return out

    def close(self) -> None:
        if self._files is not None:
            self._files.close()
        self._files, self._initialiser, self._stored, self._kept = None, None, {}, {}

    def _check(self, checkpoint: Checkpoint, problems: Mapping[str, Sequence[str]]) -> None:
        where = checkpoint.files.path
        if not self._stored:
            raise StagecutError(
                f"No tensor in {where} has a name that this model uses. It has "
                f"{listing(checkpoint.files.tensors, 3)}; the model has {listing(self._sites, 3)}. "
                "Give this model's own checkpoint."
            )
        if problems:
            lines = [f"- {len(names)} {kind}\n  {', '.join(names)}" for kind, names in problems.items()]
            raise StagecutError("\n".join([f"The checkpoint {where} does not fit the model.", *lines]))

    def _report(
        self, checkpoint: Checkpoint, absent: Sequence[str], aliases: Mapping[str, Sequence[str]]
    ) -> None:
        used = {key for paths in aliases.values() for each in _copies(checkpoint, paths) for key in each.keys}
        notes = {
            "lacks {}, which the model's initialiser made": [
                name for name in absent if name not in self._kept
            ],
            "lacks {}, which kept the values in memory": [name for name in absent if name in self._kept],
            "has {}, which the model does not use": [
                key for key in checkpoint.files.tensors if key not in used and key not in checkpoint.ignored
            ],
        }
        for note, names in notes.items():
            if names:
                message = note.format(f"{len(names)} tensor(s)")
                warnings.warn(f"{checkpoint.files.path} {message}: {listing(names)}.", stacklevel=2)


def listing(names: Iterable[str], limit: int = 20) -> str:
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return printable(", ".join(names[:limit])) + more


def _refuse_loose_tensors(model: nn.Module) -> None:
    loose = [
        join_path(path, name)
        for path, module in model.named_modules()
        # A hook may compute the attribute before each call, as the old weight_norm does.
        if not forward_pre_hooks(module)
        for name, value in vars(module).items()
        if type(value) is torch.Tensor and value.is_meta
    ]
    if loose:
        raise StagecutError(
            f"Nothing can fill meta tensors that are plain attributes: {listing(loose)}. "
            "Register each with `register_buffer`, or create it with device='cpu'."
        )


def _copies(checkpoint: Checkpoint | None, paths: Sequence[str]) -> list[Stored]:
    return [checkpoint.tensors[path] for path in paths if path in checkpoint.tensors] if checkpoint else []


def _misfits(site: TensorSite, copies: Sequence[Stored]) -> Iterable[tuple[str, str]]:
    first = copies[0]
    if site.is_parameter and site.dtype.is_floating_point and not first.dtype.is_floating_point:
        yield _QUANTISED, f"stored as {first.keys[0]}"
    elif first.shape != site.shape:
        yield _MISSHAPEN, f"{list(first.shape)} in the checkpoint, {list(site.shape)} in the model"
    else:
        for other in copies[1:]:
            # Weights that were trained apart differ from their first rows on.
            if not torch.equal(first.load(_COMPARED_ROWS), other.load(_COMPARED_ROWS).to(first.dtype)):
                yield _UNTIED, f"{first.keys[0]} and {other.keys[0]}"


def _initialiser(
    meta_model: MetaModel,
    initialisation: Callable[[MetaModel], Initialisation],
    wanted: Mapping[str, Sequence[TensorSite]],
    seed: int,
) -> Initialiser:
    plan = initialisation(meta_model)
    ranked = {
        name: sorted(sites, key=lambda site: site.name in plan.followers) for name, sites in wanted.items()
    }
    initialiser = Initialiser(meta_model, plan.steps, ranked, seed)
    if initialiser.unwritten:
        causes = "".join(f" {cause}." for cause in dict.fromkeys(initialiser.unwritten.values()) if cause)
        raise StagecutError(
            f"No initialiser of the model sets {len(initialiser.unwritten)} tensor(s) on the meta device: "
            f"{', '.join(initialiser.unwritten)}.{causes} {UNWRITTEN_FIX}"
        )
    return initialiser
