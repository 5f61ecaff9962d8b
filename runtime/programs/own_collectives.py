"""Checks the groups on which the model itself calls `torch.distributed`.

Such code takes each rank for a replica, with a batch of its own.
"""

import warnings
from collections.abc import Collection

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.lowering.communication import COUNTS_RANKS
from stagecut.compiler.lowering.script import Collective
from stagecut.compiler.model.axes import STAGE
from stagecut.runtime.job.mesh import Mesh

_FIX = 'Give it the group of the replicas, pipe.mesh.get_group("data")'


def require_groups_of_replicas(collectives: Collection[Collective], mesh: Mesh) -> None:
    asks_size = {each.ranks for each in collectives if each.name == COUNTS_RANKS.co_name}
    for name, source, ranks, counts_ranks in () if mesh.alone else collectives:
        axes = [axis for axis in (STAGE, *mesh.added_axes) if len({mesh.index(axis, r) for r in ranks}) > 1]
        call = f"The model calls torch.distributed's {name} ({source}) on a group"
        if axes and name == COUNTS_RANKS.co_name:
            warnings.warn(
                f"{call} of {len(ranks)} ranks, but the job has {mesh.replicas} replica(s). {_FIX}.",
                stacklevel=1,
            )
        elif STAGE in axes:
            raise StagecutError(
                f"{call} with ranks of several stages, which never come to that line together. {_FIX}, or "
                "use one stage."
            )
        # A sum that is then divided by the size is right, and the question for that size has a warning.
        elif axes and counts_ranks and not ("reduce" in name and ranks in asks_size):
            raise StagecutError(
                f"{call} with several {axes[0]} ranks, which would count one batch twice. {_FIX}."
            )
