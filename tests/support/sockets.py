"""Counts what a rank's host connects to."""

from unittest import mock

import psutil
import torch.distributed as dist

from stagecut.runtime.job import host_messages
from stagecut.runtime.job.mesh import Mesh


def connections():
    """By address, since a new socket may get the descriptor of one that has closed."""
    return {(each.laddr, each.raddr) for each in psutil.Process().net_connections("tcp") if each.raddr}


def counted(work):
    """Calls `work` with a list that gains each hop's peer. Returns its result, and the most sockets.

    Sockets of the groups on the device are left out: on GPUs those are NCCL's.
    """
    before, on_device, at_most = connections(), set(), set()
    new_group, swap = Mesh.new_group, host_messages.swap
    peers = []
    dist.barrier()

    def device_group(mesh, partition):
        earlier = connections()
        group = new_group(mesh, partition)
        on_device.update(connections() - earlier)
        dist.barrier()  # Or a quicker rank's next connection would count as this group's.
        return group

    def hop(value, hop, group):
        peers.append(hop.peer)
        answer = swap(value, hop, group)
        at_most.add(len(connections() - before - on_device))
        return answer

    with mock.patch.object(Mesh, "new_group", device_group), mock.patch.object(host_messages, "swap", hop):
        return work(peers), max(at_most)
