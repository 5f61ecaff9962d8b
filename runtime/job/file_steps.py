"""Steps of a save or load, which succeed on every rank or fail on every rank."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.job.agreement import AgreedError, together
from stagecut.runtime.job.mesh import Mesh

T = TypeVar("T")


def gather_results(
    mesh: Mesh,
    failed: str,
    step: Callable[[], T],
    *,
    to_first: bool = False,
    group: dist.ProcessGroup | None = None,
) -> list[T]:
    """Runs `step` on each rank and returns all results, with `to_first` only on rank 0.

    `failed` begins the message if any raises. They talk on `group`, by default the host group.
    """
    try:
        return together(lambda: (None, _explained(step)), group or mesh.host_group, to_first=to_first)[1]
    except StagecutError as error:
        raise AgreedError(f"{failed} {error}") from error


def _explained(step: Callable[[], T]) -> T:
    try:
        return step()
    except StagecutError:
        raise
    except OSError as error:
        raise StagecutError(f"{error}. Check the folder's free space and permissions.") from error
    except Exception as error:
        raise StagecutError(f"{type(error).__name__}: {error}") from error
