"""Us and the peers. Each step clears the gradients, then runs the same forward and backward."""

import copy
import dataclasses
import functools
import importlib.util
import os
import tempfile
import time
import types

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleSingle, get_schedule_class

import stagecut as sc
from bench.pieces import PIECES, AddPositions, inputs_of, targets_of, token_loss
from bench.settings import DEVICE, DTYPE, RANKS, SLOWDOWN, sized
from stagecut import passes
from stagecut.testing.benchmark import Contender

OURS, DEEPSPEED, TRANSFORMERS, MATMUL = "stagecut", "DeepSpeed", "transformers", "matrix products"
_MATMUL_SIZE, _MATMUL_REPEATS = sized(toy=(64, 1), cpu=(2048, 2), gpu=(8192, 50))
MATMUL_FLOPS = 2 * _MATMUL_SIZE**3 * _MATMUL_REPEATS


def line_up(work):
    """Everyone who can run a workload, so that one run serves all of its rows."""
    model = work.model()
    contenders = {OURS: slowed(ours(copy.deepcopy(model), work), SLOWDOWN)}
    if work.config.model_type == "gpt2" or DEVICE == "cuda":
        contenders[MATMUL] = matrix_products()
    for split in work.splits:
        contenders[str(split)] = torch_pipelining(copy.deepcopy(model), work, split)
    for experts in work.experts if work.replicas > 1 else ():
        contenders[f"{TRANSFORMERS} {experts}"] = transformers_expert_parallel(model, work, experts)
    if work.config.model_type == "gpt2" and importlib.util.find_spec("deepspeed"):
        contenders[DEEPSPEED] = deepspeed_pipeline(model, work)
    return contenders


def passes_with(*more, stages=1):
    usual = [passes.LeafFusion(), passes.BlockGrouping(), passes.FuseKernels()]
    return [*usual, *more, passes.StageAssignment(stages=stages)]


def ours(model, work, **options):
    batch = work.batch(dist.get_rank() % work.replicas)
    example = {key: value[: work.rows] for key, value in batch.items()}
    if work.replicas == 1:
        program = sc.compile(model, example=example)
    else:
        program = sc.compile(model, passes_with(passes.ExpertPartition(work.replicas)), example=example)
        options["zero"] = 3
    return Contender.training(sc.Pipeline(program, microbatches=work.microbatches, **options), batch)


def slowed(contender, share):
    """Plants a slowdown: every step takes `share` longer, by the wall clock and in CPU time."""

    def step():
        start = time.perf_counter()
        contender.step()
        end = start + (1 + share) * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass

    return dataclasses.replace(contender, step=step) if share else contender


def matrix_products():
    """The machine's rate on square matrices, with all ranks busy as they are in a step."""
    left, right, result = torch.randn(3, _MATMUL_SIZE, _MATMUL_SIZE, device=DEVICE, dtype=DTYPE)
    return Contender(lambda: [torch.mm(left, right, out=result) for _ in range(_MATMUL_REPEATS)])


def with_fused_norms(model):
    """On GPUs we swap that kernel in by ourselves, and anyone who tunes by hand would."""

    def forward(norm, x):
        return nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

    for module in model.modules():
        if DEVICE == "cuda" and hasattr(module, "variance_epsilon"):
            module.forward = types.MethodType(forward, module)
    return model


def torch_pipelining(model, work, split):
    model, count, rank = with_fused_norms(model), len(split.blocks), dist.get_rank()
    named = dict(model.named_parameters())
    pieces = [
        PIECES[work.config.model_type](model, span, index == 0, index == count - 1)
        for index, span in enumerate(split.spans())
    ]
    device = next(model.parameters()).device
    mine = [index for index in range(count) if split.rank_of(index) == rank]
    stages = [PipelineStage(pieces[index], index, count, device) for index in mine]
    kind = get_schedule_class(split.schedule)
    # Scaling the loss spares it a pass over all gradients.
    schedule = kind(
        stages[0] if issubclass(kind, PipelineScheduleSingle) else stages,
        work.microbatches,
        loss_fn=lambda logits, targets: token_loss(logits, targets) / work.microbatches,
        scale_grads=False,
    )
    held, tied = _held_parameters(named, pieces, split)
    batch = work.batch()
    inputs = inputs_of(model, batch) if 0 in mine else ()
    keywords = {"target": targets_of(model, batch)} if count - 1 in mine else {}

    def step():
        for parameter in held.values():
            parameter.grad = None
        schedule.step(*inputs, **keywords, return_outputs=False)
        for parameter, group in tied:
            dist.all_reduce(parameter.grad, group=group)

    return Contender(step, lambda: {name: each.grad for name, each in held.items()})


def _held_parameters(named, pieces, split):
    """This rank's parameters by name, and those that other ranks hold too, each with its group."""
    owners = {}
    for index, piece in enumerate(pieces):
        for parameter in piece.parameters():
            owners.setdefault(parameter, set()).add(split.rank_of(index))
    groups = {each: dist.new_group(sorted(ranks)) for each, ranks in owners.items() if len(ranks) > 1}
    held = {name: each for name, each in named.items() if dist.get_rank() in owners[each]}
    return held, [(each, groups[each]) for each in held.values() if each in groups]


def distributed_by_transformers(model, sizes, **options):
    """It divides a model only while it loads one."""
    from transformers.distributed import DistributedConfig

    with tempfile.TemporaryDirectory() as own_folder:
        folder = [own_folder]
        dist.broadcast_object_list(folder)
        model.save_pretrained(folder[0])
        dist.barrier()
        options |= {"distributed_config": DistributedConfig(**sizes), "dtype": DTYPE}
        sharded = type(model).from_pretrained(folder[0], **options).train()
        dist.barrier()
    return with_fused_norms(sharded)


def transformers_expert_parallel(model, work, experts):
    sizes = {"ep_size": work.replicas, "fsdp_size": work.replicas}
    sharded = distributed_by_transformers(model, sizes, experts_implementation=experts)
    batch = work.batch(dist.get_rank())

    def step():
        sharded.zero_grad()
        sharded(**batch, use_cache=False).loss.backward()

    return Contender(
        step, lambda: {name: each.grad.full_tensor() for name, each in sharded.named_parameters()}
    )


class _NoUpdate(torch.optim.Optimizer):
    """DeepSpeed always steps an optimizer and then clears the gradients. This one only keeps them."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.0})
        self.kept = {}

    def step(self, closure=None):
        self.kept.update({each: each.grad for each in self.param_groups[0]["params"]})


def deepspeed_pipeline(model, work):
    os.environ.setdefault("DS_ACCELERATOR", DEVICE)
    import deepspeed
    from deepspeed.pipe import PipelineModule, TiedLayerSpec

    body = model.transformer
    tokens = functools.partial(
        TiedLayerSpec, "tokens", nn.Sequential, body.wte, tied_weight_attr=["0.weight"]
    )
    head = tokens(forward_fn=lambda tied, hidden: nn.functional.linear(hidden, tied[0].weight))
    layers = [tokens(), AddPositions(body.wpe), *body.h, body.ln_f, head]
    deepspeed.init_distributed(dist.get_backend())
    module = PipelineModule(layers, num_stages=RANKS, loss_fn=token_loss)
    optimizer = _NoUpdate(module.parameters())
    config = {
        "train_micro_batch_size_per_gpu": work.rows,
        "gradient_accumulation_steps": work.microbatches,
        "gradient_clipping": 0.0,
        "steps_per_print": 10**9,
        "bf16": {"enabled": torch.bfloat16 == DTYPE},
    }
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
    batch = work.batch()
    pairs = list(
        zip(batch["input_ids"].split(work.rows), targets_of(model, batch).split(work.rows), strict=True)
    )

    def step():
        optimizer.kept.clear()
        engine.train_batch(iter(pairs))

    return Contender(
        step, lambda: {name: optimizer.kept.get(each) for name, each in model.named_parameters()}
    )
