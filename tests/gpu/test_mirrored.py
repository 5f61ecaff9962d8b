"""A mirrored tensor gives what the plain one gives, and is read without a wait for the device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from stagecut.compiler.execution.mirrored import mirror
from stagecut.testing.syncs import watch_syncs
from tests.support.flash import same_sequence

DEVICE = torch.device("cuda", 0)
#: Each keeps two dimensions.
FOLLOWED = [
    lambda x: x + 1,
    lambda x: x + True,
    lambda x: 2 - x.long(),
    lambda x: (x > 1).to(torch.int32),
    lambda x: (~x.bool() | (x == 2)).long(),
    lambda x: x[:, -2:],
    lambda x: x[:1],
    lambda x: x.transpose(0, 1).contiguous().view(1, -1),
    lambda x: x.cumsum(0, dtype=torch.int32),
    lambda x: x.cumsum(dim=1),
    lambda x: F.pad(x, (1, 0)),
    lambda x: torch.cat([x, x]) % 3,
    lambda x: (torch.arange(x.shape[1], device=x.device) + x.min() - x).abs(),
    lambda x: x * torch.tensor([[2]], device=x.device),
    lambda x: F.pad(x.nonzero().flatten(), (0, 1), value=2)[None][:, :9],
]


def write_through_a_view(x):
    x[0].add_(1)
    return x


def write_through_data(x):
    x.data.add_(1)
    return x


def write_to_one_of_two(x):
    first, second = x.nonzero(), x.nonzero()
    first += 5
    return F.pad(torch.cat([first, second, x.nonzero()]), (0, 0, 1, 0))[:4]


NOT_FOLLOWED = [
    write_through_a_view,
    write_through_data,
    write_to_one_of_two,
    lambda x: torch.add(x, 1, out=x.clone()),
    lambda x: x.clone().t_(),
    lambda x: (x / 2).long(),
    lambda x: x + torch.ones_like(x),
    lambda x: x.cpu().to(x.device),
    lambda x: x.to("cpu").to("cuda"),
    copy.deepcopy,
]
ROWS = st.lists(st.lists(st.integers(0, 3), min_size=3, max_size=3), min_size=1, max_size=3)


def mirrored(rows):
    original = torch.tensor(rows)
    return mirror(original.to(DEVICE), original)


def read(x):
    return x.tolist(), x.max().item(), bool(x.any()), int(x.sum()), x.nonzero().tolist(), x.cpu().tolist()


def applied(steps, x):
    for step in steps:
        x = step(x)
    return x


@settings(max_examples=60)
@given(ROWS, st.lists(st.lists(st.sampled_from(FOLLOWED), max_size=4), min_size=1, max_size=3))
def test_reads_after_integer_operations_never_wait(rows, chains):
    source = mirrored(rows)
    for steps in chains * 2:
        with watch_syncs(DEVICE) as syncs:
            result = applied(steps, source)
            seen = read(result)
        expected = applied(steps, torch.tensor(rows))
        assert (syncs, seen) == ([], read(expected))
        torch.testing.assert_close(result.detach().cpu(), expected)


@settings(max_examples=100)
@given(ROWS, st.lists(st.sampled_from(FOLLOWED + NOT_FOLLOWED), max_size=4))
def test_no_read_is_stale(rows, steps):
    ours, plain = [mirrored(rows)], [torch.tensor(rows, device=DEVICE)]
    for step in steps:
        for values in (ours, plain):
            values.append(step(values[-1]))
        assert list(map(read, ours)) == list(map(read, plain))


def test_a_long_chain_is_read_from_the_device():
    assert applied([lambda x: x + 1] * 2000, mirrored([[1]])).item() == 2001


def test_its_device_serves_as_a_device():
    device = mirrored([[1]]).device
    assert isinstance(device, torch.device)
    assert {device, DEVICE, torch.device(device), copy.deepcopy(device)} == {DEVICE}
    assert (device.type, device.index, f"{device}") == ("cuda", 0, "cuda:0")
    with torch.cuda.device(device):
        made = [torch.rand(2, device=device), torch.ones(2).to(device), torch.nn.Linear(1, 1).to(device).bias]
    assert [(type(each.data), each.device) for each in made] == [(torch.Tensor, DEVICE)] * 3
    assert torch.tensor([1], device=device).to("cpu").is_cpu


def test_a_write_in_inference_mode_is_seen():
    with torch.inference_mode():
        assert write_through_a_view(mirrored([[1]]) + 1).item() == 3


@pytest.mark.parametrize("operator", [same_sequence, torch.ops.stagecut_tests.same_sequence])
def test_a_kernel_gets_its_lengths_as_flash_attn_passes_them(operator):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bounds, longest):
            ctx.save_for_backward(bounds)
            ctx.longest = longest
            return operator(bounds, len(x), longest, longest_k=longest).float() @ x

        @staticmethod
        def backward(ctx, gradient):
            allowed = operator(*ctx.saved_tensors, len(gradient), ctx.longest, ctx.longest)
            return allowed.float() @ gradient, None, None

    bounds, x = mirrored([0, 1, 4]), torch.ones(4, device=DEVICE, requires_grad=True)
    with watch_syncs(DEVICE) as syncs:
        result = Kernel.apply(x, bounds, bounds.diff().max())
        result.sum().backward()
    assert (syncs, type(result), x.grad.tolist()) == ([], torch.Tensor, [1, 3, 3, 3])
