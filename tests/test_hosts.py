"""Jobs that span hosts, which are network namespaces here, and ranks that stall."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from stagecut.runtime.job import failure_log
from tests.hosts_job import COMPARED_AT, SAVED_AT, optimizer_for
from tests.support.oracle import assert_same
from tests.support.plain import Stack, rows

ROOT = Path(__file__).parents[1]
#: Reserved for documentation, and routed nowhere but between the two namespaces.
ADDRESSES = ["192.0.2.1", "192.0.2.2"]
#: The job's timeout is longer than a test may take, so nothing passes by running into it.
PATIENCE, NEVER = 150, 3600
ENDLESS = 10**9


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Host:
    def __init__(self, index, folder):
        self.index, self.folder = index, folder
        self.name = f"stagecut-{uuid.uuid4().hex[:12]}"
        self.log = folder / f"node-{index}.log"
        self.node = None

    def start(self, steps, timeout=NEVER):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={self.index}"]
        meeting = [f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
        job = ["-m", "tests.hosts_job", self.folder, str(steps), str(timeout)]
        with self.log.open("w") as log:
            self.node = subprocess.Popen(
                ["ip", "netns", "exec", self.name, *launcher, *meeting, *job],
                cwd=ROOT,
                env={**os.environ, "GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
            )

    def wait_for(self, text):
        deadline = time.monotonic() + PATIENCE
        while text not in self.log.read_text():
            assert self.node.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)

    def end(self):
        """The node's exit status and output."""
        with suppress(subprocess.TimeoutExpired):
            self.node.wait(PATIENCE)
        return self.node.returncode, self.log.read_text()

    def kill(self):
        """torchrun and its workers, which are all that runs in this namespace."""
        while processes := ip("netns", "pids", self.name).split():
            for process in processes:
                with suppress(ProcessLookupError):
                    os.kill(int(process), signal.SIGKILL)
        if self.node is not None:
            self.node.kill()
            self.node.wait()


@pytest.fixture
def hosts(tmp_path):
    if shutil.which("ip") is None:
        pytest.skip("needs ip, from iproute2")
    first, second = pair = [Host(index, tmp_path) for index in range(2)]
    with ExitStack() as cleanup:
        try:
            for host in pair:
                ip("netns", "add", host.name)
                cleanup.callback(ip, "netns", "delete", host.name)
                cleanup.callback(host.kill)
            ip("-n", first.name, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second.name)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        for host, address in zip(pair, ADDRESSES, strict=True):
            ip("-n", host.name, "address", "add", f"{address}/30", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", host.name, "link", "set", link, "up")
        yield pair


def trained_untouched():
    model = Stack()
    optimizer = optimizer_for(model.parameters())
    for step in range(1, COMPARED_AT + 1):
        model(*rows(seed=step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train_past_the_checkpoint(hosts, timeout=NEVER):
    for host in hosts:
        host.start(ENDLESS, timeout)
    for host in hosts:
        host.wait_for(f"stage {host.index} is past step {COMPARED_AT}")


def test_a_job_on_two_hosts_resumes_after_one_is_killed(hosts, tmp_path):
    train_past_the_checkpoint(hosts)
    hosts[1].kill()
    status, output = hosts[0].end()
    assert status == 1, output
    assert "First cause: rank 1 died" in output

    for host in hosts:
        host.start(COMPARED_AT)
    for host in hosts:
        status, output = host.end()
        assert status == 0, output
    unbroken, resumed = (load_file(tmp_path / f"from-step-{step}.safetensors") for step in (0, SAVED_AT))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert_same(resumed, trained_untouched())


def stall_rank_1(where):
    model, armed = Stack(), []

    def stall():
        if armed and dist.get_rank() == 1:
            dist.barrier()

    model.head.register_forward_hook(lambda *_: stall() if where == "forward" else None)
    passes = [LeafFusion(), BlockGrouping(), StageAssignment(2)]
    program = sc.compile(model, passes, example=rows(2))
    dist.barrier()
    pipe = sc.Pipeline(program, microbatches=2, schedule="1f1b", timeout=3)
    pipe.train_step(rows())
    armed.append(True)
    if where == "own code":
        stall()
    with pytest.raises(sc.StagecutError) as caught:
        pipe.train_step(rows())
    if pipe.rank == 0:
        # Rank 1 has been stuck in this barrier until now.
        dist.barrier()
    return str(caught.value)


@pytest.mark.parametrize(
    ("where", "statuses"),
    [
        (
            "forward",
            [
                "rank 1 is at 1F0, the forward of piece 1 on microbatch 0",
                "rank 0 waits for rank 1 at 0B0, the backward of piece 0 on microbatch 0",
            ],
        ),
        (
            "own code",
            [
                "rank 1 is outside the pipeline, after 2 call(s)",
                "rank 0 is in Pipeline.train_step, its call 3",
            ],
        ),
    ],
    ids=["in a forward", "between steps"],
)
def test_a_stalled_rank_ends_the_job_after_the_timeout(ranks, where, statuses):
    for message in ranks.run(2, stall_rank_1, where, timeout=PATIENCE):
        headline, *lines = message.splitlines()
        assert "a rank stalled for the timeout of 3 s" in headline
        assert [line.strip() for line in lines] == statuses


def write_to_a_silent_store():
    log, entry = failure_log.FailureLog(dist.group.WORLD), failure_log.Report("cause", 0, "stalled")
    over = threading.Event()
    log._store = mock.Mock(get=lambda key: over.wait())
    with mock.patch.object(failure_log, "_STORE_SECONDS", 1):
        log.sync(entry)
    over.set()
    return log.lost, log.entries == [entry]


def test_a_store_whose_host_has_vanished_is_given_up(ranks):
    assert ranks.run(1, write_to_a_silent_store, timeout=PATIENCE) == [(True, True)]
