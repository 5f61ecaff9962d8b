from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from stagecut.runtime.job.mesh import Mesh


def ask_on_one_rank():
    # As after `init_process_group(device_id=)`. NCCL then splits each new group off the world, collectively.
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    mesh = Mesh(2, 1, torch.device("cpu"), timedelta(seconds=60))
    with mock.patch.object(dist, "new_group", side_effect=AssertionError("It would wait for rank 1.")):
        return mesh.device_mesh.shape if mesh.rank == 0 else None


def test_one_rank_alone_may_ask_for_the_mesh_of_a_job_that_is_bound_to_its_devices(ranks):
    assert ranks.run(2, ask_on_one_rank) == [(2, 1, 1, 1), None]
