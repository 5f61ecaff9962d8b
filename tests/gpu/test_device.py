"""What the other tests rely on in a device. Those not marked `emulated` hold the emulation to a real GPU."""

import copy
import gc
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.emulated_cuda.record import recording


def on_gpu(*shape, **options):
    return torch.randn(*shape, **options).cuda()


def test_tensors_on_two_devices_do_not_mix():
    x = on_gpu(3)
    assert (x * torch.tensor(2.0)).is_cuda
    assert x[torch.tensor([0, 1])].is_cuda
    for mixed in (lambda: x + torch.ones(3), lambda: x.index_select(0, torch.tensor([0]))):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()


def test_a_deep_copy_has_memory_of_its_own():
    x = torch.ones(4, device="cuda")[1:]
    copied = copy.deepcopy(x)
    x.zero_()
    assert (copied.device, copied.tolist()) == (x.device, [1, 1, 1])


def test_the_backward_runs_on_another_thread():
    x, threads = on_gpu(3).requires_grad_(), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.square().sum().backward()
    assert threads != [threading.get_ident()]
    assert torch.equal(x.grad, 2 * x)


WAITS = {
    "item": lambda x: x[0].item(),
    "to the host": lambda x: x.cpu(),
    "to the device": lambda x: torch.tensor([1.0], device=x.device),
    "boolean index": lambda x: x[x > 0],
    "host index": lambda x: x[[0, 1]],
    "nonzero": lambda x: x.nonzero(),
    "repeat": lambda x: x.repeat_interleave(torch.ones_like(x, dtype=torch.long)),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
}
NO_WAITS = {
    "arithmetic": lambda x: (x * torch.tensor(2.0)).sum(),
    "to the host": lambda x: x.to("cpu", non_blocking=True),
    "to the device": lambda x: torch.ones(3).to(x.device, non_blocking=True),
    "masked number": lambda x: x.__setitem__(x > 0, 1.0),
    "repeat": lambda x: x.repeat_interleave(torch.ones_like(x, dtype=torch.long), output_size=3),
}


@pytest.fixture
def sync_debug_mode():
    yield torch.cuda.set_sync_debug_mode
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", WAITS)
def test_sync_debug_mode_sees_a_wait(name, sync_debug_mode):
    x = on_gpu(3)
    sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="synchronizing CUDA operation"):
        WAITS[name](x)
    sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        WAITS[name](x)


@pytest.mark.parametrize("name", NO_WAITS)
def test_sync_debug_mode_passes_the_rest(name, sync_debug_mode):
    x = on_gpu(3)
    sync_debug_mode("error")
    NO_WAITS[name](x)


def test_a_bf16_product_is_added_into_fp32():
    """With whole numbers, a sum in fp32 is exact in any order, and one in bf16 is not."""
    a, b = torch.randint(64, (2, 64, 64), device="cuda").bfloat16()
    total = torch.ones(64, 64, device="cuda")
    expected = total + a.float() @ b.float()
    torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    assert torch.equal(total, expected)
    torch.testing.assert_close(a @ b, (a.float() @ b.float()).bfloat16())
    with pytest.raises(RuntimeError):
        a @ b.float()


def test_memory_statistics_follow_tensors():
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    x = torch.ones(1024, device="cuda")
    x = x + 1
    assert torch.cuda.memory_allocated() == before + 4096
    x.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() == before + 2 * 4096


def test_the_device_has_its_own_generator():
    x = torch.ones(100, device="cuda")
    torch.manual_seed(1)
    host, device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = F.dropout(x)
    assert torch.equal(torch.get_rng_state(), host)
    assert not torch.equal(F.dropout(x), first)
    torch.cuda.set_rng_state(device)
    assert torch.equal(F.dropout(x), first)


def test_a_subprocess_has_the_device():
    code = "import torch; print(torch.ones(1, device='cuda').device)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == "cuda:0"


def collectives():
    rank, other = dist.get_rank(), 1 - dist.get_rank()
    assert dist.get_backend() == dist.group.WORLD.name() == "nccl"
    whole = torch.full((4,), rank + 1.0, device="cuda", dtype=torch.bfloat16)
    own, received = whole.chunk(2)[rank], torch.empty_like(whole)
    dist.reduce_scatter_tensor(own, whole, async_op=True)
    dist.all_gather_into_tensor(whole, own, async_op=True).wait()
    transfers = [dist.P2POp(dist.isend, whole + rank, other), dist.P2POp(dist.irecv, received, other)]
    (batch,) = dist.batch_isend_irecv(transfers)
    batch.wait()
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1))
    names = [None, None]
    dist.all_gather_object(names, f"rank {rank}")
    dist.barrier()
    return received.tolist(), names


def test_nccl_keeps_the_order_of_a_group(gpus):
    assert gpus.run(2, collectives) == [([value] * 4, ["rank 0", "rank 1"]) for value in (4.0, 3.0)]


@pytest.mark.emulated
def test_a_copy_to_pinned_memory_holds_junk_until_the_host_waits():
    on_host = torch.ones(3, device="cuda").to("cpu", non_blocking=True)
    assert on_host.is_pinned()
    assert on_host.isnan().all()
    torch.cuda.synchronize()
    assert on_host.tolist() == [1, 1, 1]


def missing_waits():
    x, gathered = torch.ones(2, device="cuda"), torch.zeros(4, device="cuda")
    with recording() as record:
        work = dist.all_reduce(x, async_op=True)
        assert x.isnan().all()
    work.wait()
    assert x.tolist() == [2, 2]
    assert [each[:2] for each in record.transfers] == [("all_reduce", 8)]
    assert [each.where.split(":")[0] for each in record.syncs] == [__file__]

    for spoil, message in ((x.zero_, "changed"), (lambda: x.untyped_storage().resize_(0), "freed")):
        work = dist.all_gather_into_tensor(gathered, x, async_op=True)
        spoil()
        with pytest.raises(RuntimeError, match=f"{message} before the wait"):
            work.wait()


@pytest.mark.emulated
def test_a_missing_wait_for_a_collective_shows(gpus):
    gpus.run(2, missing_waits)


def abort_a_wait():
    group, x = dist.new_group(), torch.ones(1, device="cuda")
    dist.all_reduce(x, group=group)
    work = dist.irecv(x, 1 - dist.get_rank(), group)
    abort = threading.Timer(0.2, group.abort)
    abort.start()
    work.wait()
    abort.join()
    with pytest.raises(dist.DistBackendError, match="aborted"):
        dist.all_reduce(x, group=group)


@pytest.mark.emulated
def test_abort_ends_a_wait_for_a_peer(gpus):
    gpus.run(2, abort_a_wait)
