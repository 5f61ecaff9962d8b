"""Shows a trainer the job as data parallel: one process for each replica, however many ranks it has."""

import contextlib
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import accelerate.data_loader
import accelerate.utils
import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import recursively_apply, slice_tensors

from stagecut.compiler.model.axes import MeshShape, ranks_per_stage_replica


@dataclass(frozen=True)
class Replicas:
    """accelerate's collectives over replicas. The first rank of each speaks for it."""

    world_size: int
    count: int
    index: int
    #: How far apart the replicas' first ranks are.
    stride: int

    @classmethod
    def of(cls, shape: MeshShape, rank: int, world_size: int) -> "Replicas":
        stride = ranks_per_stage_replica(shape.axes)
        return cls(world_size, shape.replicas, rank // stride % shape.replicas, stride)

    @property
    def _firsts(self) -> slice:
        return slice(0, self.count * self.stride, self.stride)

    def gather(self, tensor: Any) -> Any:
        def of_firsts(gathered: torch.Tensor) -> torch.Tensor:
            return torch.cat(gathered.tensor_split(self.world_size)[self._firsts])

        gathered = accelerate.utils.gather(tensor)
        return gathered if self.count == self.world_size else recursively_apply(of_firsts, gathered)

    def gather_object(self, object: Any) -> Any:
        if self.world_size == 1:
            return object
        return [item for items in accelerate.utils.gather_object([object])[self._firsts] for item in items]

    def reduce(self, tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
        """As in accelerate, only XLA would apply `scale`."""

        def reduced(own: torch.Tensor) -> torch.Tensor:
            every = self.gather(own[None])
            total = every.amax(0) if reduction == "max" else every.sum(0, dtype=own.dtype)
            return total / self.count if reduction == "mean" else total

        return recursively_apply(reduced, tensor)

    @contextlib.contextmanager
    def in_loaders(self) -> Iterator[None]:
        """A loader that is made within it, and hands out rank 0's batches, has a part for each replica."""
        state = types.SimpleNamespace(**vars(PartialState()) | {"num_processes": self.count})

        def own_part(batch: Any, rows: slice, **_: Any) -> Any:
            size = rows.stop - rows.start
            return slice_tensors(
                batch, slice(self.index * size, (self.index + 1) * size) if rows.start else rows
            )

        module = accelerate.data_loader
        with shadowed(module, "PartialState", lambda: state), shadowed(module, "slice_tensors", own_part):
            yield

    @contextlib.contextmanager
    def in_modules_of(self, classes: Iterable[type]) -> Iterator[None]:
        """Within it, these methods stand for the functions that those classes took from accelerate."""
        modules = {sys.modules[each.__module__] for each in classes if each.__module__ in sys.modules}
        with contextlib.ExitStack() as stack:
            for module in modules:
                for method in (self.gather, self.gather_object, self.reduce):
                    function = getattr(accelerate.utils, method.__name__)
                    for name in [name for name, value in vars(module).items() if value is function]:
                        stack.enter_context(shadowed(module, name, method))
            yield


class ReplicaAccelerator(Accelerator):
    """Counts, gathers and shares out data by replica. Only rank 0 is the main process, as before."""

    replicas: Replicas

    @property
    def num_processes(self) -> int:
        return self.replicas.count

    @property
    def process_index(self) -> int:
        return self.replicas.index

    def gather(self, tensor: Any) -> Any:
        return self.replicas.gather(tensor)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return self.replicas.reduce(tensor, reduction, scale)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        # The ranks of a pipeline must draw alike in their workers, as for the masks of a masked model.
        seeding = getattr(getattr(data_loader, "worker_init_fn", None), "keywords", {})
        if "rank" in seeding:
            seeding["rank"] = self.replicas.index
        with self.replicas.in_loaders():
            return super().prepare_data_loader(data_loader, *args, **kwargs)


@contextlib.contextmanager
def shadowed(owner: object, name: str, value: Any) -> Iterator[None]:
    """Gives one object another attribute for a while."""
    before = {key: old for key, old in vars(owner).items() if key == name}
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name)
        vars(owner).update(before)
