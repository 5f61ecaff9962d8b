import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import stagecut as sc
from stagecut.compiler.errors import StagecutError
from stagecut.runtime.job import failure_monitor
from stagecut.runtime.job.agreement import AgreedError
from stagecut.runtime.job.failures import FailureWatch
from stagecut.runtime.job.mesh import Mesh
from tests.support.layouts import Trial, passes_for
from tests.support.plain import Stack, rows


def start(seconds=600):
    """The timeout is longer than any test may take, so nothing passes by running into it."""
    mesh = Mesh(dist.get_world_size(), 1, torch.device("cpu"), timedelta(seconds=seconds))
    return mesh, FailureWatch(mesh)


def wait_for(peer, mesh, watch):
    """The message that ends a wait for a tensor that never comes."""
    with pytest.raises(StagecutError) as caught, watch.guard(), watch.guard():  # noqa: PT012
        watch.note("forward 3", peer)
        dist.recv(torch.empty(1), peer, group=mesh.pipeline_group)
    return str(caught.value)


def raise_and_live_on():
    mesh, watch = start()
    if mesh.rank == 2:
        with pytest.raises(ValueError, match="bad label"), watch.guard():
            raise ValueError("bad label")
        message = None
    else:
        message = wait_for(1 - mesh.rank, mesh, watch)
    with pytest.raises(StagecutError, match="rank 2 raised ValueError: bad label"), watch.guard():
        pytest.fail("a stopped job ran a call")
    watch.close()
    return message


def test_an_exception_reaches_ranks_that_wait_for_someone_else(ranks):
    for message in ranks.run(3, raise_and_live_on, timeout=90)[:2]:
        assert "rank 2 raised ValueError: bad label" in message
        assert "in raise_and_live_on" in message


def refuse_then_finish_apart():
    mesh, watch = start()
    with pytest.raises(AgreedError), watch.guard():
        raise AgreedError("bad batch")
    total = torch.ones(1)
    with watch.guard():
        dist.all_reduce(total, group=mesh.world_group)
        if mesh.rank == 1:
            time.sleep(1.2)
            watch.note("the end")
    watch.close()
    return total.item()


def test_an_agreed_refusal_and_an_early_finish_are_no_failures(ranks):
    assert ranks.run(2, refuse_then_finish_apart) == [2, 2]


def leave_early():
    mesh, watch = start()
    message = wait_for(0, mesh, watch) if mesh.rank == 1 else None
    watch.close()
    dist.barrier()
    return message


def test_a_rank_that_skips_a_call_is_named(ranks):
    assert "rank 0 left the job" in ranks.run(2, leave_early, timeout=90)[1]


def stall(on_gpu):
    mesh, watch = start()
    # NCCL raises no timeout of its own, so there the monitor has to notice.
    watch._monitor.on_gpu = on_gpu
    mesh.timeout = timedelta(seconds=1.5)
    dist.barrier()
    message = None
    if mesh.rank < 2:
        with pytest.raises(StagecutError) as caught, watch.guard():  # noqa: PT012
            watch.note("forward 3", mesh.rank + 1)
            transfer = dist.irecv(torch.empty(1), mesh.rank + 1, group=mesh.pipeline_group)
            transfer.wait(timedelta(seconds=600) if on_gpu else mesh.timeout)
        message = str(caught.value)
    dist.barrier()
    watch.close()
    return message


@pytest.mark.parametrize("on_gpu", [False, True], ids=["noticed by Gloo", "noticed by the monitor"])
def test_a_stall_names_the_awaited_rank_and_action(ranks, on_gpu):
    for message in ranks.run(3, stall, on_gpu, timeout=90)[:2]:
        assert "timeout of 1.5 s" in message
        assert "rank 1 waits for rank 2 at forward 3" in message
        assert message.splitlines()[1].strip().startswith("rank 2 is outside the pipeline")


def test_nothing_happens_alone():
    before = threading.enumerate()
    watch = FailureWatch(Mesh(2, 1, torch.device("cpu"), timedelta(seconds=1)))
    for _ in range(2):
        with pytest.raises(KeyError), watch.guard():
            raise KeyError
    assert threading.enumerate() == before


def own_process(rank, size, port, scenario, results):
    """A rank that may be killed. Rank 0 hosts the store."""
    store = dist.TCPStore("127.0.0.1", port, size, is_master=rank == 0)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    results.put((rank, scenario[0](*scenario[1:])))
    time.sleep(600)


@pytest.fixture
def launch(ranks):
    context = multiprocessing.get_context("forkserver")
    results, processes = context.Queue(), []

    def launch(size, *scenario):
        port = free_port()
        for rank in range(size):
            processes.append(context.Process(target=own_process, args=(rank, size, port, scenario, results)))
            processes[-1].start()
        return processes, results

    yield launch
    for process in processes:
        process.kill()
        process.join()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def get_killed(victim, awaited):
    mesh, watch = start()
    dist.barrier()
    if mesh.rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    return wait_for(awaited[mesh.rank], mesh, watch)


@pytest.mark.parametrize(
    ("victim", "awaited"),
    [(2, [1, 2, None]), (1, [2, None, 0]), (0, [None, 0, 1])],
    ids=["awaited", "awaited by nobody", "host of the store"],
)
def test_a_killed_rank_is_named(launch, victim, awaited):
    _, results = launch(3, get_killed, victim, awaited)
    for _ in range(2):
        assert f"rank {victim} died" in results.get(timeout=90)[1]


def stay_stuck():
    failure_monitor._LAST_RESORT_SECONDS = 0.5
    mesh, watch = start()
    if mesh.rank == 1:
        with watch.guard():
            dist.barrier()
            time.sleep(600)
    with pytest.raises(KeyError), watch.guard():  # noqa: PT012
        dist.barrier()
        raise KeyError


def test_a_rank_that_cannot_be_unblocked_exits(launch):
    processes, _ = launch(2, stay_stuck)
    processes[1].join(90)
    assert processes[1].exitcode == 1
    assert processes[0].is_alive()


def count_leftovers():
    """After each of 16 Pipelines in four layouts. The models stay, as a user may keep them."""
    counts, models = [], []
    for stages, zero in [(2, 0), (1, 0), (1, 1), (1, 3)] * 4:
        trial = Trial(Stack(2), passes_for(stages), rows(), zero=zero)
        optimizer = sc.Muon(trial.pipe)
        trial.step(*[rows()] * trial.pipe.data_size)
        optimizer.step()
        models.append(trial.model)
        del trial, optimizer
        gc.collect()
        dist.barrier()
        counts.append((psutil.Process().num_threads(), psutil.Process().num_fds()))
    return counts


def test_dropped_pipelines_leave_no_thread_or_socket(launch):
    _, results = launch(2, count_leftovers)
    # Rank 0 also holds the server's end of each connection to the store.
    counts = dict(results.get(timeout=200) for _ in range(2))[1]
    assert counts[-1] == counts[1], counts


def start_again_after_a_failure():
    first = Trial(Stack(2), passes_for(2), rows())
    first.step(rows())
    with pytest.raises((KeyError, StagecutError)), first.pipe._watch.guard():  # noqa: PT012
        if first.pipe.rank:
            raise KeyError
        first.pipe.train_step(rows())
    second, third = (Trial(Stack(2), passes_for(2), rows()) for _ in range(2))
    for trial in (second, third, second):
        trial.step(rows())


def test_later_pipelines_share_groups_but_not_broken_ones(ranks):
    ranks.run(2, start_again_after_a_failure, timeout=90)


SCRIPT = """
import pathlib, sys
from datetime import timedelta
import torch, torch.distributed as dist
from stagecut.compiler.errors import StagecutError
from stagecut.runtime.job.failures import FailureWatch
from stagecut.runtime.job.mesh import Mesh

dist.init_process_group("gloo")
mesh = Mesh(2, 1, torch.device("cpu"), timedelta(seconds=600))
watch = FailureWatch(mesh)
try:
    for step in range(3):
        if step == 1 and mesh.rank == 1:
            raise OSError("the data is gone")
        with watch.guard():
            dist.barrier(mesh.world_group)
except StagecutError as error:
    pathlib.Path(sys.argv[1]).write_text(str(error))
"""


def test_an_exception_outside_a_call_is_shown_under_torchrun(tmp_path):
    script, seen = tmp_path / "train.py", tmp_path / "seen.txt"
    script.write_text(SCRIPT)
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, "-m", *launcher, f"--master-port={free_port()}", script, seen]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert finished.returncode == 1
    assert "rank 1 raised OSError: the data is gone" in seen.read_text(), finished.stderr
    assert "SIGABRT" not in finished.stderr
