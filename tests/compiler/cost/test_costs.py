import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import stagecut as sc
from stagecut.compiler import Estimator, Partition
from stagecut.compiler.graph.nodes import Cost
from stagecut.compiler.hardware.attention_cost import Attention, cuda_kernel
from stagecut.passes import BlockGrouping, StageAssignment
from tests.support.layouts import passes_for
from tests.support.models import batch_for, tiny

BANDWIDTH = 2e10
#: Every product runs at the peak.
IDEAL = sc.Cluster("H100", gpus_per_node=1, efficiency=1, idle_elements=0, memory_bandwidth=1e18)
HEADS, LENGTH, WIDTH = 8, 4096, 64
#: The two products of attention, with nothing skipped.
DENSE = 4 * HEADS * LENGTH**2 * WIDTH


class Product(nn.Module):
    def __init__(self, autocast=False):
        super().__init__()
        self.linear, self.autocast = nn.Linear(512, 512, bias=False), autocast

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.autocast):
            return self.linear(x).sum()


class Attend(nn.Module):
    def __init__(self, function, dtype, key_heads=HEADS, length=LENGTH):
        super().__init__()
        self.function, self.shapes = function, [(1, n, length, WIDTH) for n in (HEADS, key_heads, key_heads)]
        self.weight = nn.Parameter(torch.ones((), dtype=dtype))

    def forward(self, mask):
        return self.function(*(self.weight.expand(shape).clone() for shape in self.shapes), mask).sum()


def costs(model, example, device="cuda", **target):
    passes = [BlockGrouping(), StageAssignment(stages=1)]
    ir = sc.compile(model, passes, example=example, target=sc.Target(device=device, **target)).ir
    return sum((group.cost for group in ir.groups()), Cost())


def attention(dtype, *, masked=False, device="cuda", key_heads=HEADS, length=LENGTH, **options):
    def attend(query, key, value, mask):
        given = {"attn_mask": mask if masked else None, "enable_gqa": key_heads != HEADS}
        return scaled_dot_product_attention(query, key, value, **given, **options)

    mask = torch.ones((), dtype=torch.bool).expand(1, 1, length, length)
    return costs(Attend(attend, dtype, key_heads, length), (mask,), device)


def test_a_product_is_priced_by_the_dtype_that_it_computes_in():
    x, flops = torch.ones(64, 512), 2 * 64 * 512 * 512

    def rate(*arguments, **target):
        return flops / costs(*arguments, cluster=IDEAL, **target).weight_grad * IDEAL.machine.flops

    assert rate(Product(), (x,)) == pytest.approx(67e12)
    assert rate(Product(), (x,), precision="bf16") == pytest.approx(989e12)
    # Autocast's copies are the rest.
    cast, plain = (
        costs(Product(each), (torch.ones(4096, 512),), cluster=IDEAL).total for each in (True, False)
    )
    assert plain / 15 < cast < plain / 4
    assert rate(Product().bfloat16(), (x.bfloat16(),)) == pytest.approx(989e12)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert rate(Product(), (x,)) == pytest.approx(494.5e12)
    finally:
        matmul.fp32_precision = before
    assert costs(Product(), (x,), "cpu").weight_grad == flops


def test_dropout_keeps_a_byte_for_each_element_on_cuda_wherever_it_is_traced():
    def saved(rate):
        model = nn.Sequential(nn.Linear(8, 512), nn.Dropout(rate))
        options = {"example": (torch.ones(4, 8),), "loss": lambda output, _: output.sum()}
        ir = sc.compile(model, target=sc.Target(cluster=IDEAL), **options).ir
        return sum(group.cost.saved_bytes for group in ir.groups())

    assert saved(0.1) - saved(0.0) == 4 * 512


def test_experts_are_priced_by_their_dtype_too():
    def weight_grad(precision):
        return costs(tiny("mixtral"), batch_for("mixtral"), precision=precision, cluster=IDEAL).weight_grad

    assert weight_grad(None) == pytest.approx(989 / 67 * weight_grad("bf16"))


@pytest.mark.parametrize(
    ("dtype", "key_heads", "width", "masked", "kernel"),
    [
        (torch.bfloat16, 8, 64, False, "flash"),
        (torch.bfloat16, 2, 64, False, "flash"),
        (torch.bfloat16, 8, 64, True, "efficient"),
        (torch.bfloat16, 8, 512, False, "efficient"),
        (torch.float32, 8, 64, False, "efficient"),
        (torch.float32, 2, 64, False, "math"),
        (torch.float32, 8, 6, False, "math"),
        (torch.float64, 8, 64, False, "math"),
    ],
)
def test_the_kernel_that_cuda_takes(dtype, key_heads, width, masked, kernel):
    query, key = torch.empty(1, 8, 4, width), torch.empty(1, key_heads, 4, width)
    call = Attention(query, key, key, dtype, torch.empty(4, 4) if masked else None)
    assert cuda_kernel(call) == kernel
    with sdpa_kernel(SDPBackend.MATH):
        assert cuda_kernel(call) == "math"


def test_flash_skips_the_masked_half_and_keeps_no_scores():
    whole, causal = attention(torch.bfloat16), attention(torch.bfloat16, is_causal=True)
    assert whole.forward > DENSE
    assert causal.total == pytest.approx(whole.total / 2, rel=0.15)
    inputs_and_result, row_sums = 4 * HEADS * LENGTH * WIDTH * 2, HEADS * LENGTH * 4
    assert causal.saved_bytes == whole.saved_bytes == inputs_and_result + row_sums
    # A CPU would take the math kernel for dropout, but the plan is not for a CPU.
    assert attention(torch.bfloat16, is_causal=True, dropout_p=0.1) == causal


def test_a_dense_mask_takes_the_slower_kernel_and_is_kept():
    flash, masked = attention(torch.bfloat16), attention(torch.bfloat16, masked=True)
    assert masked.total > 1.5 * flash.total
    assert masked.saved_bytes == flash.saved_bytes + 2 * LENGTH**2


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_grouped_queries_in_fp32_keep_what_the_math_kernel_keeps(dropout):
    options = {"key_heads": 2, "length": 256, "is_causal": True, "dropout_p": dropout}
    priced, scores = attention(torch.float32, **options), HEADS * 256**2
    with sdpa_kernel(SDPBackend.MATH):
        traced = attention(torch.float32, device="cpu", **options)
    # A CPU keeps dropout's mask as floats, and CUDA as bytes.
    assert priced.saved_bytes == traced.saved_bytes - 3 * scores * bool(dropout) > 4 * scores


@torch.library.custom_op("a_flash_attn::varlen_forward", mutates_args=())
def varlen_forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, max_seqlen_k: int, causal: bool, window_size_left: int
) -> torch.Tensor:
    raise AssertionError("only its shape is asked for")


varlen_forward.register_fake(lambda q, *_: torch.empty_like(q))


class FlashAttn(torch.autograd.Function):
    """As the flash-attn library calls its kernel."""

    @staticmethod
    def forward(ctx, *arguments):
        result = varlen_forward(*arguments)
        ctx.save_for_backward(*arguments[:3], result)
        return result


def test_the_flash_attn_library_is_priced_by_the_keys_that_a_query_sees():
    def flash(longest, window=-1):
        def attend(*tensors):
            return FlashAttn.apply(*(each[0].transpose(0, 1) for each in tensors[:3]), longest, True, window)

        return costs(Attend(attend, torch.bfloat16), (torch.ones(1),))

    assert flash(LENGTH).total == pytest.approx(attention(torch.bfloat16, is_causal=True).total, rel=0.01)
    assert flash(LENGTH).saved_bytes == 4 * HEADS * LENGTH * WIDTH * 2
    assert flash(LENGTH // 8).total < flash(LENGTH).total / 3
    assert flash(LENGTH, window=128).total < flash(LENGTH).total / 3


def estimator(length, world_size=4, device="cuda", **target):
    with torch.device("meta"):
        model = tiny("llama", hidden_size=2048, intermediate_size=8192, head_dim=64)
    tokens = torch.ones(1, length, dtype=torch.long)
    links = {"network_bandwidth": BANDWIDTH, "network_latency": 0, "bandwidth_efficiency": 1}
    cluster = sc.Cluster("CPU" if device == "cpu" else "H100", nodes=world_size, gpus_per_node=1, **links)
    job = sc.Target(cluster=cluster, precision="bf16", schedule="1f1b", **target)
    ir = sc.compile(model, passes_for(2), example={"input_ids": tokens, "labels": tokens}, target=job).ir
    return Estimator(ir, ir.groups(), 2)


def first_stage(estimator, schedule):
    costs, _ = estimator.costs(Partition(schedule, (0, 1), (0, 3)))
    return costs.pieces[0], costs.end_seconds[0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_split_backward_reduces_after_w(device):
    # So few tokens that the network is the slower part.
    alone, sharded = estimator(64, world_size=2, device=device), estimator(64, zero=2, device=device)
    bare, split, whole = (
        first_stage(*each)[0] for each in [(alone, "zb1p"), (sharded, "zb1p"), (sharded, "1f1b")]
    )
    assert split.input_grad == bare.input_grad < whole.input_grad
    assert split.weight_grad > bare.weight_grad > whole.weight_grad


def test_on_cuda_new_weights_arrive_during_the_first_forward():
    long = estimator(16384, zero=2)
    gathers = [unit.gathered / 2 / BANDWIDTH for unit in long.units[:3]]
    assert first_stage(estimator(64, zero=2, device="cpu"), "1f1b")[1] == pytest.approx(sum(gathers))
    # Only the embedding and the first block have too little to hide behind.
    assert gathers[0] < first_stage(long, "1f1b")[1] <= sum(gathers[:2]) < 0.6 * sum(gathers)
