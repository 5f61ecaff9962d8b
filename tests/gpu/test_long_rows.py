"""At these sizes CUDA takes its flash, grouped and generated kernels, and the host runs ahead of it."""

from unittest import mock

import pytest
import torch

from stagecut.passes import (
    CompileBlocks,
    ContextParallel,
    ExpertPartition,
    FusedLoss,
    FuseKernels,
    Offload,
    Recompute,
    TensorParallel,
)
from tests import emulated_cuda
from tests.gpu.comparison import Comparison
from tests.gpu.test_offload import passes_with
from tests.support.models import tiny

pytestmark = pytest.mark.skipif(emulated_cuda.is_active(), reason="needs a real GPU")

LENGTH = 2048
SIZES = {
    "hidden_size": 512,
    "head_dim": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "vocab_size": 4096,
    "max_position_embeddings": LENGTH,
    "use_cache": False,
}
#: The model, ranks, stages, passes and the pipeline's options.
LAYOUTS = {
    "compiled": ("llama", 1, 2, [FusedLoss(512), CompileBlocks()], {"schedule": "zb1p"}),
    "compiled under ZeRO-3": ("qwen3", 2, 1, [CompileBlocks()], {"zero": 3}),
    "compiled tensor": ("llama", 2, 1, [TensorParallel(2), CompileBlocks()], {}),
    "selective": ("llama", 1, 1, [Recompute(selective=True), Offload()], {}),
    "offload": ("llama", 1, 2, [Offload()], {"offload_optimizer": True}),
    "offload under ZeRO-3": ("llama", 2, 1, [Recompute(), Offload()], {"zero": 3, "offload_optimizer": True}),
    "zero bubble": ("gemma3_text", 4, 2, [], {"zero": 2, "schedule": "zbv"}),
    "sequence": ("llama", 2, 1, [TensorParallel(2, sequence=True), FusedLoss()], {}),
    "context": ("qwen3", 2, 1, [ContextParallel(2), FusedLoss()], {"zero": 3}),
    "experts": ("mixtral", 2, 1, [ExpertPartition(2)], {"zero": 3}),
}


class LongRows(Comparison):
    #: A twentieth of a weight. After larger steps, plain bf16 is itself far from fp32.
    rate, length = 1e-3, LENGTH

    def check_bf16(self, actual, plain, exact):
        """Fused and divided kernels round in other places than the plain model, so both are held to fp32."""
        assert actual.keys() == exact.keys()
        for name, truth in exact.items():
            ours, theirs = (float((each[name] - truth).norm() / truth.norm()) for each in (actual, plain))
            assert ours <= 2 * theirs, f"{name} is off by {ours:.1%}, and in plain bf16 by {theirs:.1%}"


def behind_the_host(step):
    """Queues a tenth of a second of work first, so that a missing wait for a stream reads stale memory."""

    def delayed(batch):
        square = torch.ones(8192, 8192, device="cuda", dtype=torch.bfloat16)
        for _ in range(70):
            square @ square
        return step(batch)

    return delayed


def train(layout):
    name, _, stages, more, options = LAYOUTS[layout]
    # With every expert chosen, rounding cannot send a token elsewhere.
    model = tiny(name, **SIZES, **({"num_experts_per_tok": 4} if name == "mixtral" else {}))
    passes = passes_with(FuseKernels(), *more, stages=stages)
    comparison = LongRows(model, passes, precision="bf16", **options)
    with mock.patch.object(comparison.pipe, "train_step", behind_the_host(comparison.pipe.train_step)):
        comparison.train(3)
    del comparison
    torch.cuda.empty_cache()  # Other tests' ranks share the GPU.


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bf16_on_long_rows(gpus, layout):
    gpus.run(LAYOUTS[layout][1], train, layout)
