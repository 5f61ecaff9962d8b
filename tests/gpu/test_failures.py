"""A rank that raises, exits, dies or stalls ends a job on NCCL, which itself would only keep waiting."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stagecut as sc
from stagecut.runtime.job.failures import FailureWatch
from stagecut.runtime.job.mesh import Mesh, pick_device
from stagecut.testing import RankFailure
from stagecut.testing.ranks import gpu_sharing_variables
from tests import emulated_cuda
from tests.support.layouts import passes_for


@pytest.fixture(autouse=True)
def _fresh_ranks_afterwards(gpus):
    """NCCL's watchdog may end a process some time after it has lost a peer."""
    yield
    if not emulated_cuda.is_active():
        gpus.close()


def started(stages=2, timeout=None):
    """A pipeline after one step, and its batch. The default timeout is longer than a test may take."""
    torch.manual_seed(0)
    model, batch = nn.Sequential(*[nn.Linear(4, 4) for _ in range(4)]), (torch.randn(4, 4),)
    program = sc.compile(model, passes_for(stages), example=batch, loss=lambda out, _: out.square().mean())
    pipe = sc.Pipeline(program)
    pipe.train_step(batch).item()
    if timeout:
        pipe._mesh.timeout = timedelta(seconds=timeout)
    return pipe, batch


def in_the_forward_of(rank, pipe, event):
    """A layer's own `forward` would be lowered again, and the event would come before the step."""
    if pipe.rank == rank:
        pipe._store.call = lambda unit, function, args, kwargs: event(*args)


def raise_in_a_forward():
    pipe, batch = started()
    in_the_forward_of(1, pipe, mock.Mock(side_effect=ValueError("bad label")))
    with pytest.raises((sc.StagecutError, ValueError)) as caught:
        pipe.train_step(batch).item()
    return str(caught.value)


def test_an_exception_reaches_a_rank_that_waits_on_its_gpu(gpus):
    first, second = gpus.run(2, raise_in_a_forward, timeout=120)
    assert "rank 1 raised ValueError: bad label" in first
    assert second == "bad label"


def stall_in_a_forward():
    pipe, batch = started(timeout=2)

    def stall(hidden):
        while pipe._watch._monitor.cause is None:
            time.sleep(0.1)
        return hidden

    in_the_forward_of(1, pipe, stall)
    with pytest.raises(sc.StagecutError) as caught:
        pipe.train_step(batch).item()
    return str(caught.value)


def test_a_stall_in_a_call_names_the_rank_and_its_action(gpus):
    for message in gpus.run(2, stall_in_a_forward, timeout=120):
        assert "stalled for the timeout of 2 s" in message
        assert "rank 1 is at 1F0" in message


def stall_after_the_call():
    """Only rank 0 starts a sum, so its GPU never finishes a call from which its host has returned."""
    mesh = Mesh(2, 1, pick_device(), timedelta(seconds=600))
    watch, total, woken = FailureWatch(mesh), torch.ones(1, device="cuda"), threading.Event()
    mesh.timeout = timedelta(seconds=3)
    if mesh.rank == 1:
        with watch.guard():
            pass
        while watch._monitor.cause is None:
            time.sleep(0.1)
        return watch._monitor.cause
    # The emulated device is never behind its host: there the host waits, and the event is told of it.
    behind = mock.patch.object(torch.cuda.Event, "query", side_effect=woken.is_set)
    with behind if emulated_cuda.is_active() else contextlib.nullcontext():
        with watch.guard():
            work = dist.all_reduce(total, group=mesh.world_group, async_op=True)
            if not emulated_cuda.is_active():
                work.wait()
        with pytest.raises(sc.StagecutError) as caught:  # noqa: PT012
            work.wait()
            pytest.fail(f"an aborted sum was read as {total.item()}")
        woken.set()
    return str(caught.value)


def test_a_stall_after_a_call_has_returned_is_raised_in_place_of_junk(gpus):
    for message in gpus.run(2, stall_after_the_call, timeout=120):
        assert "stalled for the timeout of 3 s" in message
        assert "rank 0 waits for its GPU to finish stall_after_the_call, its call 1" in message


def pause_between_calls():
    pipe, batch = started(timeout=1)
    before = pipe.eval_step(batch).item()
    time.sleep(4)
    pipe._mesh.timeout = timedelta(seconds=600)
    return before, pipe.eval_step(batch).item()


def test_long_work_between_calls_is_no_stall(gpus):
    for before, after in gpus.run(2, pause_between_calls, timeout=120):
        assert after == pytest.approx(before)


def end_the_last_rank(how, stages):
    pipe, batch = started(stages)
    if pipe.rank == stages - 1:
        os.kill(os.getpid(), signal.SIGKILL) if how == "kill" else dist.destroy_process_group()
    pipe.train_step(batch).item()


def test_a_killed_rank_is_named_also_by_one_that_is_not_connected_to_it(gpus):
    with pytest.raises(RankFailure) as caught:
        gpus.run(4, end_the_last_rank, "kill", 4, timeout=120)
    assert all("rank 3 died without a report" in caught.value.failures[rank] for rank in range(3))


@pytest.mark.emulated
def test_a_rank_that_waits_in_destroy_process_group_is_named(gpus):
    """Ranks that share a GPU pose as several nodes, and then NCCL does not wait."""
    with pytest.raises(RankFailure) as caught:
        gpus.run(2, end_the_last_rank, "destroy", 2, timeout=120)
    assert "rank 1 called destroy_process_group" in caught.value.failures[0]


def exit_on_one_rank():
    pipe, batch = started()
    if pipe.rank == 1:
        sys.exit(3)
    with pytest.raises(sc.StagecutError) as caught:
        pipe.train_step(batch).item()
    print(caught.value, flush=True)
    sys.stdin.read()


def test_sys_exit_is_told_to_the_others_and_does_not_wait_for_them():
    """No launcher ends either process, and rank 0 lives on until rank 1 has gone."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shares = torch.cuda.device_count() < 2
    command = [sys.executable, "-c", f"import {__name__} as test; test.exit_on_one_rank()"]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(2):
            own = {
                "RANK": str(rank),
                "LOCAL_RANK": str(0 if shares else rank),
                **(gpu_sharing_variables(rank) if shares else {}),
            }
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=os.environ | job | own, **pipes)))
            stack.callback(ranks[-1].kill)
        assert ranks[1].wait(150) == 3
        assert "rank 1 left the job while the others went on" in ranks[0].communicate(timeout=60)[0]
        assert ranks[0].returncode == 0
