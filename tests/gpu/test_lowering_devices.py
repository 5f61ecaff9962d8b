"""Lowering sees each tensor on the device that it will be on, and the runtime keeps it there."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import stagecut as sc
from stagecut.passes import Recompute
from stagecut.testing import check_pass
from tests.support.layouts import passes_for
from tests.support.on_gpu import GpuTrial
from tests.support.plain import WIDTH, Block, Stack, rows


def trial_of(model, **options):
    trial = GpuTrial(model, rows(), **options)
    assert len(trial.pipe.plan.to_dict()["stages"]) == 2
    trial.step(rows(seed=1), rows(seed=2))
    return trial


class Launches(Block):
    """As a Triton kernel does, it takes an address and refuses one on the host."""

    def forward(self, x):
        if x.data_ptr() and not x.is_cuda:
            pytest.fail("a GPU kernel was tried on a CPU tensor")
        return super().forward(x)


@torch.library.custom_op("stagecut_tests::gpu_sign", mutates_args=(), device_types="cuda")
def gpu_sign(x: torch.Tensor) -> torch.Tensor:
    return x.sign()


class CallsOperator(Block):
    def forward(self, x):
        return super().forward(x) * gpu_sign(x.detach())


@pytest.mark.parametrize("block", [Launches, CallsOperator])
def test_a_gpu_kernel_gets_gpu_tensors(block):
    trial_of(Stack(block=block))


class AsksForItsDevice(Stack):
    def forward(self, x, y):
        return super().forward(x.sin() if x.is_cuda else x, y)


@pytest.mark.parametrize(
    ("target", "device"), [(None, "cuda"), (sc.Target(zero=1), "cuda"), (sc.Target(device="cpu"), "cpu")]
)
def test_compile_lowers_for_the_device_that_will_run(target, device):
    model = AsksForItsDevice()
    expected = model(*rows()).detach()
    program = sc.compile(model, example=rows(), target=target)
    assert program.ir.target.device == device
    assert ("sin(" in str(program.ir)) == (device == "cuda")
    torch.testing.assert_close(sc.Pipeline(program, device="cpu").train_step(rows()), expected)


def test_compile_uses_the_gpu_of_its_rank(monkeypatch):
    last, before = torch.cuda.device_count() - 1, torch.cuda.current_device()
    monkeypatch.setenv("LOCAL_RANK", str(last))
    assert sc.compile(Stack(), example=rows()).ir.setting.device.index == last
    assert torch.cuda.current_device() == before


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_check_pass_runs_where_the_model_is(device):
    program = check_pass(Stack().to(device), Recompute(), [each.to(device) for each in rows()])
    assert program.ir.target.device == device


def with_table(use):
    class Tabled(Block):
        def __init__(self):
            super().__init__()
            self.table = torch.randint(1, 4, (WIDTH,)).sort(descending=True).values

        def forward(self, x):
            return super().forward(use(x, self.table))

    return Stack(block=Tabled)


ON_THE_HOST = {
    "numpy": lambda x, table: x * float(table.numpy().mean()),
    "item": lambda x, table: x / table[0].item(),
    "with a host tensor": lambda x, table: x * (table / torch.arange(1, WIDTH + 1)).to(x.device),
    "as a scalar": lambda x, table: x / table.sum(),
    "as lengths": lambda x, table: x + pack_padded_sequence(x, table).data.mean(),
    "read and uploaded": lambda x, table: x * table.to(x.device) / table.tolist()[0],
}


@pytest.mark.parametrize("use", ON_THE_HOST)
def test_an_attribute_that_is_used_on_the_host_stays_there(use):
    model = with_table(ON_THE_HOST[use])
    trial_of(model)
    assert all(block.table.is_cpu for block in model.blocks)


def test_it_is_there_while_blocks_are_timed_too():
    trial_of(with_table(ON_THE_HOST["numpy"]), passes=passes_for(2, balance="measured"))


@pytest.mark.parametrize(
    "use", [lambda x, table: x / table, lambda x, table: x / table[None].float().to(x.device)]
)
def test_an_attribute_that_is_used_on_the_device_moves_there(use):
    model, reference = with_table(use), with_table(use)
    for block in reference.blocks:
        block.table = block.table.cuda()
    trial = trial_of(model, reference=reference)
    assert all(block.table.is_cuda for block in model.blocks)
    assert trial.step(rows()).syncs == 0


class HostSkip(Stack):
    """Values on the host go past every block: one that trains and one that does not."""

    def run(self, x):
        kept, order = x.cpu(), x.detach().sum(1).cpu().argsort()
        scaled = kept[order] * torch.arange(WIDTH)
        x = super().run(x)
        return x + (scaled + kept * order[:, None] + torch.ones(WIDTH)).to(x.device)


def host_values_cross():
    trial = trial_of(HostSkip())
    assert "on the host" in str(sc.compile(HostSkip(), passes_for(2), example=rows()).ir)
    assert trial.step(rows(), rows(seed=3)).lowerings == 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_host_value_crosses_a_cut_as_one(gpus, ranks):
    gpus.run(ranks, host_values_cross)


@pytest.mark.parametrize(
    "upload", [lambda each: each.cuda(), lambda each: each.to("cuda"), lambda each: each.cuda(0).float()]
)
def test_a_branch_on_an_uploaded_value_leaves_the_cuts(upload):
    class Branches(Stack):
        def forward(self, x, y):
            flip = (upload(torch.ones(WIDTH)) * upload(y) * y.abs()).sum() > 0
            return super().forward(-x if flip else x, y)

    x, y = rows()
    trial = trial_of(Branches())
    trial.step((x, y), (x, -y))
    assert trial.step((x, 2 * y), (x, -2 * y)).lowerings == 0
