"""Steps that succeed on every rank or fail on every rank."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.agreement import gather_objects
from stagecut.runtime.failures import AgreedError
from stagecut.runtime.mesh import Mesh

T = TypeVar("T")


def gather_results(mesh: Mesh, failed: str, step: Callable[[], T]) -> list[T]:
    """Runs `step` on each rank and returns all results. `failed` begins the message if any raises."""
    cause = None
    try:
        result: tuple[bool, Any] = (True, step())
    except Exception as error:
        cause, result = error, (False, _describe(error))
    results = gather_objects(result, mesh.host_group)
    reports = {rank: value for rank, (succeeded, value) in enumerate(results) if not succeeded}
    if reports:
        raise _refusal(mesh, failed, reports) from cause
    return [value for _, value in results]


def refusal(mesh: Mesh, failed: str, errors: Mapping[int, BaseException]) -> AgreedError:
    """For errors that every rank already knows of."""
    return _refusal(mesh, failed, {rank: _describe(error) for rank, error in errors.items()})


def _refusal(mesh: Mesh, failed: str, reports: Mapping[int, str]) -> AgreedError:
    rank = min(reports)
    where = "" if len(reports) == mesh.world_size else f"On rank {rank}: "
    return AgreedError(f"{failed} {where}{reports[rank]}")


def _describe(error: BaseException) -> str:
    if isinstance(error, OSError):
        return f"{error}. Check the folder's free space and permissions."
    return str(error) if isinstance(error, StagecutError) else f"{type(error).__name__}: {error}"
