import copy
import importlib
import itertools
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.runtime.experts.copies import Copies
from stagecut.runtime.job.mesh import Mesh
from tests.support.experts import exchange_tokens

WIDTH, COUNT = 16, 4


def member():
    return nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH))


class Stacked(nn.Module):
    """Fused, with its own names, another argument order, and a buffer with a value per expert."""

    def __init__(self):
        super().__init__()
        self.n, self.top_k = COUNT, 2
        self.weight = nn.Parameter(torch.empty(COUNT, WIDTH, WIDTH))
        self.register_buffer("gain", torch.arange(1.0, COUNT + 1))

    def forward(self, tokens, weights, indices):
        rows = tokens.flatten(0, -2).repeat_interleave(self.top_k, dim=0)
        total = sum(
            (indices.reshape(-1, 1) == e) * (rows @ self.weight[e]) * self.gain[e] for e in range(self.n)
        )
        return (total * weights.reshape(-1, 1)).view(-1, self.top_k, WIDTH).sum(1).view_as(tokens)


class EveryMember(nn.ModuleList):
    """Routed, and calls idle members too."""

    def forward(self, tokens, indices, weights):
        total = torch.zeros_like(tokens)
        for index, expert in enumerate(self):
            rows, slots = torch.where(indices == index)
            total.index_add_(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return total


class Layer(nn.Module):
    def __init__(self, experts, style="plain"):
        super().__init__()
        self.router, self.experts, self.style = nn.Linear(WIDTH, COUNT), experts, style

    def forward(self, tokens, indices):
        weights = self.router(tokens).softmax(-1).gather(1, indices.clamp(max=COUNT - 1))
        if self.style == "keywords":
            return self.experts(indices=indices, weights=weights, tokens=tokens[None])[0]
        if self.style == "one_hot":
            one_hot = nn.functional.one_hot(indices[:, :1], COUNT + 1)[..., :COUNT]
            return self.experts(tokens, one_hot, weights[:, :1])
        if self.style == "plain":
            return self.experts(tokens, indices, weights)
        total = torch.zeros_like(tokens)
        for index in dict.fromkeys(indices[indices < COUNT].tolist()):
            rows, slots = torch.where(indices == index)
            total.index_add_(0, rows, self.experts[index](tokens[None, rows])[0] * weights[rows, slots, None])
        return total


class Tangle(nn.Module):
    """Two lists in one caller, a layer between their calls, an unused result and a call without gradients."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.ModuleList(member() for _ in range(COUNT)) for _ in range(2))
        self.inner = Layer(Stacked(), "keywords")

    def forward(self, tokens, indices):
        chosen = indices[indices < COUNT].unique().tolist()
        for index in chosen[:2]:
            tokens = tokens + self.second[index](self.first[index](tokens.T.contiguous().T))
        tokens = self.inner(tokens, indices)
        self.first[3](tokens)
        for index in chosen[2:]:
            with torch.no_grad():
                shift = self.second[index](tokens)
            tokens = tokens + shift
        return tokens


def library_experts(family, prefix, implementation):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = getattr(module, f"{prefix}Config")()
    sizes = dict.fromkeys(["hidden_size", "d_model"], WIDTH)
    sizes |= dict.fromkeys(["intermediate_size", "moe_intermediate_size", "d_ff"], 8)
    sizes |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], COUNT)
    for name, value in (sizes | {"dropout_rate": 0.0}).items():
        if hasattr(config, name):
            setattr(config, name, value)
    config._experts_implementation = implementation
    return getattr(module, f"{prefix}Experts", None) or getattr(module, f"{prefix}NaiveMoe"), config


def build(name):
    """A model, and the path and kind of each of its expert layers."""
    if name == "stacked":
        return Layer(Stacked(), "keywords"), {"experts": "fused"}
    if name == "every_member":
        return Layer(EveryMember(member() for _ in range(COUNT))), {"experts": "routed"}
    if name == "looped":
        return Layer(nn.ModuleList(member() for _ in range(COUNT)), "loop"), {"experts": "looped"}
    if name == "tangle":
        return Tangle(), {"inner.experts": "fused", "first": "looped", "second": "looped"}
    kind, config = library_experts(*name.split())
    if name.startswith("switch"):
        return Layer(kind(config), "one_hot"), {"experts": "routed"}
    return Layer(kind(config)), {"experts": "fused"}


def split(name, mesh):
    """The untouched model, and a copy with only this rank's experts."""
    torch.manual_seed(0)
    reference, kinds = build(name)
    for weight in reference.parameters():
        nn.init.normal_(weight, std=0.2)
    model = copy.deepcopy(reference)
    layers = []
    for path, kind in kinds.items():
        experts = model.get_submodule(path)
        members = () if kind == "fused" else tuple(f"{path}.{key}" for key, _ in experts.named_children())
        caller = path.rpartition(".")[0] if kind == "looped" else path
        weights = tuple(dict(experts.named_parameters(path)))
        layers.append(ExpertLayer(path, kind, COUNT, caller, weights, members, mesh.expert_degree))
    exchange_tokens(model, layers, mesh)
    for layer in layers:
        experts, members = model.get_submodule(layer.path), layer.members
        held = layer.held_by(mesh.expert_rank)
        for key, weight in list(experts.named_parameters(recurse=False)):
            setattr(experts, key, nn.Parameter(weight.detach()[held.start : held.stop].clone()))
        for index, member_path in enumerate(members):
            if index not in held:
                model.get_submodule(member_path).to("meta")
    return reference, model


def batch(rank, routing):
    generator = torch.Generator().manual_seed(rank)
    tokens = torch.randn(5 + 2 * rank, WIDTH, generator=generator)
    options = {"spread": COUNT, "crowded": 2, "dropped": COUNT + 1}[routing]
    indices = torch.rand(len(tokens), options, generator=generator).argsort()[:, :2]
    return tokens, indices.fill_(COUNT) if routing == "dropped" and rank == 0 else indices


def twice(model, tokens, indices, reentrant=None):
    for _ in range(2):
        if reentrant is None:
            tokens = tokens + model(tokens, indices)
        else:
            tokens = tokens + checkpoint(model, tokens, indices, use_reentrant=reentrant)
    return tokens


def compare(name, mesh, routing, reentrant=None, frozen=(), inputs_trained=lambda rank: True):
    reference, model = split(name, mesh)
    for key, weight in [*reference.named_parameters(), *model.named_parameters()]:
        weight.requires_grad_(not key.startswith(frozen))
    for rank in range(mesh.world_size):
        tokens, indices = batch(rank, routing)
        output = twice(reference, tokens.requires_grad_(inputs_trained(rank)), indices)
        if output.requires_grad:
            output.square().mean().backward()
        if rank == mesh.rank:
            expected, expected_gradient = output, tokens.grad

    tokens, indices = batch(mesh.rank, routing)
    output = twice(model, tokens.requires_grad_(inputs_trained(mesh.rank)), indices, reentrant)
    output.square().mean().backward()
    with torch.no_grad():
        evaluated = twice(model, tokens, indices)
    found = {"output": output, "evaluated": evaluated, "input": tokens.grad}
    wanted = {"output": expected, "evaluated": expected, "input": expected_gradient}
    for key, weight in model.named_parameters():
        whole = reference.get_parameter(key)
        found[key], wanted[key] = weight.grad, None if weight.is_meta else whole.grad
        if "router" in key and weight.requires_grad:
            found[key] = torch.zeros_like(weight) if weight.grad is None else weight.grad
            dist.all_reduce(found[key])
        elif weight.shape != whole.shape and whole.grad is not None:
            wanted[key] = whole.grad.chunk(mesh.expert_degree)[mesh.expert_rank]
    case = f"{name}, {routing}, reentrant={reentrant}, frozen={frozen}"
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-6, msg=lambda text: f"{case}: {text}")


def expert_mesh():
    return Mesh(1, dist.get_world_size(), torch.device("cpu"), timedelta(seconds=60))


def check_routings(names, routings, checkpointing):
    mesh = expert_mesh()
    for name, routing, reentrant in itertools.product(names, routings, checkpointing):
        compare(name, mesh, routing, reentrant)


@pytest.mark.parametrize(
    "family", ["mixtral Mixtral", "qwen3_moe Qwen3Moe", "deepseek_v3 DeepseekV3", "gpt_oss GptOss"]
)
def test_fused_experts_of_transformers_match(ranks, family):
    names = [f"{family} eager", f"{family} grouped_mm"]
    ranks.run(2, check_routings, names, ["spread", "crowded"], [None, False])


@pytest.mark.parametrize(
    "name",
    [
        "stacked",
        "every_member",
        "looped",
        "switch_transformers SwitchTransformers eager",
        "mixtral Mixtral eager",
    ],
)
def test_idle_ranks_dropped_tokens_and_checkpointing_match(ranks, name):
    ranks.run(2, check_routings, [name], ["spread", "crowded"], [None, False, True])
    try:
        build(name)[0](*batch(0, "dropped"))
    except RuntimeError as error:
        if "num_classes" not in str(error):
            raise
        pytest.skip("this transformers' own experts cannot drop a token")
    ranks.run(2, check_routings, [name], ["dropped"], [None, False, True])


def test_one_expert_per_rank_matches(ranks):
    ranks.run(4, check_routings, ["stacked", "every_member", "looped"], ["crowded", "dropped"], [False])


def test_lists_and_layers_inside_one_caller_match(ranks):
    ranks.run(2, check_routings, ["tangle"], ["spread", "crowded", "dropped"], [None, False])


def check_frozen_parts(name):
    mesh = expert_mesh()
    for routing, reentrant in itertools.product(["crowded", "dropped"], [None, False]):
        for frozen in [("router",), ("experts",), ("router", "experts.2", "experts.3")]:
            compare(name, mesh, routing, reentrant, frozen, lambda rank: False)
        compare(name, mesh, routing, reentrant, ("router", "experts"), lambda rank: rank == 1)


@pytest.mark.parametrize("name", ["stacked", "every_member", "looped"])
def test_ranks_agree_on_the_backward_whatever_is_frozen(ranks, name):
    ranks.run(2, check_frozen_parts, name)


def check_bfloat16():
    mesh = expert_mesh()
    names = ["mixtral Mixtral grouped_mm", "every_member", "looped"]
    for name, routing in itertools.product(names, ["spread", "crowded"]):
        reference, model = (each.bfloat16() for each in split(name, mesh))
        wanted, found = {}, {}
        for each, results, ranks in [(reference, wanted, range(2)), (model, found, [mesh.rank])]:
            for rank in ranks:
                tokens, indices = batch(rank, routing)
                output = each(tokens := tokens.bfloat16().requires_grad_(), indices)
                output.sum().backward()
                if rank == mesh.rank:
                    results.update(output=output, input=tokens.grad)
        for key, weight in model.named_parameters():
            whole = reference.get_parameter(key).grad
            if "router" in key:
                dist.all_reduce(weight.grad)
            if not weight.is_meta and whole is not None:
                found[key] = weight.grad
                wanted[key] = whole if whole.shape == weight.shape else whole.chunk(2)[mesh.expert_rank]
        for key, value in wanted.items():
            assert found[key].dtype == torch.bfloat16
            assert (found[key] - value).norm() <= 2 * torch.finfo(torch.bfloat16).eps * value.norm(), key


def test_bfloat16_matches_to_its_rounding(ranks):
    ranks.run(2, check_bfloat16)


@given(st.integers(0, 4), st.data(), st.sampled_from([torch.bfloat16, torch.float32, torch.float64]))
def test_copies_are_summed_without_rounding_in_between(count, data, dtype):
    origins = data.draw(st.lists(st.integers(0, count - 1), max_size=40) if count else st.just([]))
    ascending = data.draw(st.booleans())
    origins = torch.tensor(sorted(origins) if ascending else origins, dtype=torch.long)
    copies = Copies(origins, count, ascending)
    # Exact in bf16, but 1 added to 1,024 is lost there. The large ones cancel within each row.
    values = torch.ones(len(origins), 3)
    for row in range(count):
        if len(own := torch.where(origins == row)[0]) > 1:
            values[own[0]], values[own[-1]] = 1024, -1024
    exact = torch.zeros(count, 3).index_add_(0, origins, values).to(dtype)
    values, rows = values.to(dtype).requires_grad_(), exact.clone().requires_grad_()
    summed, made = copies.sum(values), copies.make(rows)
    torch.autograd.backward([summed, made], [exact, values.detach()])
    torch.testing.assert_close([summed, rows.grad], [exact] * 2, rtol=0, atol=0)
    torch.testing.assert_close([made, values.grad], [exact[origins]] * 2, rtol=0, atol=0)


def operations_of_a_layer():
    mesh = expert_mesh()
    tokens, indices = batch(mesh.rank, "spread")
    weights = torch.ones(indices.shape, requires_grad=True)
    experts = split("stacked", mesh)[1].experts
    with torch.autograd.profiler.profile() as profile:
        experts(tokens.requires_grad_(), weights, indices).sum().backward()
    return {event.name for event in profile.function_events}


def test_the_exchange_adds_nothing_with_atomics(ranks):
    for names in ranks.run(2, operations_of_a_layer):
        assert {"_SumBackward", "_MakeBackward"} <= names
        assert not [each for each in names if re.search("index_add|scatter_(add|reduce)|index_put", each)]


def check_refusals():
    mesh = expert_mesh()
    tokens, indices = batch(mesh.rank, "spread")
    weights = torch.ones(indices.shape)
    _, fused = split("stacked", mesh)
    with pytest.raises(StagecutError, match="were called with tensors of shapes"):
        fused.experts(tokens, torch.ones(len(tokens), COUNT), indices)
    with pytest.raises(StagecutError, match="indices outside 0 to 3"):
        fused.experts(tokens, weights, indices + 9 * mesh.rank)
    with pytest.raises(StagecutError, match="1 of 2 ranks"), torch.set_grad_enabled(mesh.rank == 0):
        fused(tokens, indices)
    fused(tokens, indices)
    assert (fused.experts.n, fused.experts.top_k, len(fused.experts.gain)) == (COUNT, 2, COUNT)
    with pytest.raises(StagecutError, match="is on another rank"):
        split("every_member", mesh)[1].experts[3 - 3 * mesh.rank](tokens)
    with pytest.raises(StagecutError, match="outside its layer's forward"):
        split("looped", mesh)[1].experts[0](tokens)


def test_calls_that_cannot_be_partitioned_are_refused(ranks):
    ranks.run(2, check_refusals)
