"""Before a step, checks that the ranks of each axis will make the same collectives."""

from collections.abc import Mapping, Sequence

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.schedules.deadlock import check_collectives
from stagecut.runtime.job.agreement import AgreedError, gather_objects
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.programs.variants import Variant

#: For each microbatch, a digest of its collectives on each axis.
Orders = Sequence[Mapping[str, int]]


def require_same_order(mesh: Mesh, everyones: Sequence[Orders], own: Sequence[Variant]) -> None:
    """Collective. A replica with fewer microbatches repeats its last, and one with none borrows."""
    for axis in sorted({axis for orders in everyones for order in orders for axis in order}):
        for rank, orders in enumerate(everyones):
            first = mesh.rank_at({axis: 0}, rank)
            for at in range(max(len(orders), len(everyones[first])) if orders and everyones[first] else 0):
                if orders[: at + 1][-1].get(axis) != everyones[first][: at + 1][-1].get(axis):
                    made = own[: at + 1][-1].collectives.get(axis, ()) if own else ()
                    lists = gather_objects(made, mesh.host_group)
                    try:
                        check_collectives(axis, {each: lists[each] for each in (first, rank)})
                    except StagecutError as error:
                        raise AgreedError(str(error)) from None
