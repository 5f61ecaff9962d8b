"""ParameterStore under a hand-made placement and driver, against the untouched model in one process."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from stagecut.compiler.model.layouts import ParameterLayout
from stagecut.compiler.model.placement import ExpertLayer, ParameterInfo, Placement, Unit, expert_layouts
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.shard import local_part
from stagecut.runtime.sharding.store import ParameterStore

WIDTH, VOCABULARY, EXPERTS = 5, 7, 2


def close(actual, expected, name=""):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6, msg=lambda text: f"{name}: {text}")


class Block(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.unused = nn.Parameter(torch.randn(3))
        self.gain = nn.Parameter(torch.rand(()))
        self.register_buffer("shift", torch.randn(WIDTH))
        self.reentrant = reentrant

    def inner(self, x, branch):
        return torch.tanh((self.second if branch else self.first)(x) * self.gain + self.shift.to(x.dtype))

    def forward(self, x, branch):
        if self.reentrant is None:
            return self.inner(x, branch)
        return checkpoint(self.inner, x, branch, use_reentrant=self.reentrant)


class Experts(nn.Module):
    """Stands in for an expert layer: a rank applies the experts that it holds, with no all-to-all."""

    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 3)
        self.scales = nn.Parameter(torch.randn(EXPERTS))
        self.members = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, x, expert):
        row = expert % len(self.stack)
        return self.members[expert](x @ self.stack[row] * self.scales[row])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.plain, self.again = Block(), Block(reentrant=True)
        self.experts, self.last = Experts(), Block(reentrant=False)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.idle = nn.Parameter(torch.randn(2))


#: The modules that each piece calls. `plain` runs twice, with another unit in between.
PIECES = (("embed", "plain", "again", "plain"), ("experts", "last", "head"))


def place(model, stages, degree=1, pieces=PIECES, bf16=False, kept=()):
    aliases = {}
    for alias, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(alias)
    infos = {
        names[0]: ParameterInfo(
            names[0], tuple(p.shape), p.dtype, "matrix", tuple(names), names[0].endswith(("stack", "scales"))
        )
        for p, names in aliases.items()
    }
    units = tuple(
        Unit(path, piece, tuple(aliases[p][0] for p in model.get_submodule(path).parameters()))
        for piece, paths in enumerate(pieces)
        for path in dict.fromkeys(paths)
    )
    piece_stages = tuple(piece % stages for piece in range(len(pieces)))
    holders = {
        name: tuple(sorted({piece_stages[unit.piece] for unit in units if name in unit.parameters})) or (0,)
        for name in infos
    }
    members = tuple(f"experts.members.{index}" for index in range(EXPERTS))
    of_experts = tuple(name for name in infos if name.startswith("experts."))
    layers = (ExpertLayer("experts", "routed", EXPERTS, "experts", of_experts, members, degree),)
    buffers = {name: stages - 1 if name.startswith("last") else 0 for name, _ in model.named_buffers()}
    casts = {name: torch.float32 if name in kept else torch.bfloat16 for name in infos if bf16}
    layouts = {name: ParameterLayout(info.shape, info.dtype, casts.get(name)) for name, info in infos.items()}
    layouts |= expert_layouts(layers[0], layouts, {name: info.aliases for name, info in infos.items()})
    experts = layers if of_experts else ()
    return Placement(stages, piece_stages, infos, holders, buffers, units, experts, layouts=layouts)


def make_mesh(stages=1, degree=1):
    return Mesh(stages, degree, torch.device("cpu"), timedelta(seconds=60))


def seeded(seed=0, kind=Model):
    torch.manual_seed(seed)
    return kind()


def tokens(step, replica, microbatch):
    generator = torch.Generator().manual_seed(100 * step + 10 * replica + microbatch)
    return torch.randint(VOCABULARY, (2 + replica,), generator=generator)


def run_piece(model, piece, x, replica, call):
    for path in PIECES[piece]:
        extra = () if path in ("embed", "head") else (replica % 2,)
        x = call(path, model.get_submodule(path), (x, *extra), {})
    return x if piece == 0 else x.float().square().mean() / 8


def reference_step(model, step, replicas):
    def call(_, function, args, kwargs):
        return function(*args, **kwargs)

    for replica in range(replicas):
        for microbatch in range(2):
            hidden = run_piece(model, 0, tokens(step, replica, microbatch), replica, call)
            run_piece(model, 1, hidden, replica, call).backward()


def train_step(store, model, mesh, step, dtype=torch.float32):
    """Two microbatches: all forwards, then the backwards in reverse."""
    replica, first, second = mesh.data_rank, 0 in mesh.local_stages, mesh.stages - 1 in mesh.local_stages
    store.begin_step(True)
    flights = []
    for microbatch in range(2):
        ids, loss = tokens(step, replica, microbatch), None
        hidden = torch.empty(len(ids), WIDTH, dtype=dtype)
        if first:
            hidden = run_piece(model, 0, ids, replica, store.call)
        if not second:
            dist.send(hidden.detach(), mesh.rank_of(1))
        if not first:
            dist.recv(hidden, mesh.rank_of(0))
        received = hidden.detach().requires_grad_()
        if second:
            loss = run_piece(model, 1, received, replica, store.call)
        flights.append((hidden, received, loss))
    for index, (hidden, received, loss) in enumerate(reversed(flights)):
        gradient = torch.empty_like(received)
        if second:
            with store.backward(1, last=index == 1):
                loss.backward()
            gradient = received.grad
        if not first:
            dist.send(gradient, mesh.rank_of(0))
        if not second:
            dist.recv(gradient, mesh.rank_of(1))
        if first:
            with store.backward(0, last=index == 1):
                hidden.backward(gradient)
    store.end_step(True)


def compare_gradients(store, reference):
    gradients = store.full_gradients()
    assert list(gradients) == [name for name, _ in reference.named_parameters()]
    for name, parameter in reference.named_parameters():
        close(gradients[name], parameter.grad, name)
        if name in store.shards:
            shard = store.shards[name]
            assert (shard.parameter.grad is None) == (parameter.grad is None), name
            if parameter.grad is not None:
                assert torch.equal(local_part(shard.parameter.grad), shard.held.take(gradients[name])), name


def compare_weights(store, reference):
    state = store.full_state_dict()
    assert list(state) == list(reference.state_dict())
    for name, value in reference.state_dict().items():
        close(state[name], value, name)
    for name, shard in store.shards.items():
        assert torch.equal(local_part(shard.parameter), shard.held.take(state[name])), name
        if isinstance(shard.parameter, DTensor):
            assert torch.equal(shard.parameter.full_tensor(), state[name]), name


def trains_like_one_process(stages, degree, levels):
    mesh = make_mesh(stages, degree)
    for zero in levels:
        reference = seeded()
        model = seeded(mesh.data_rank)
        if mesh.stage > 0:
            nn.init.normal_(model.embed.weight)
        for each in (model, reference):
            each.plain.first.bias.requires_grad_(False)
            each.last.first.bias.requires_grad_(False)
        store = ParameterStore(model, place(model, stages, degree), mesh, zero=zero)
        optimizers = [
            torch.optim.SGD(each.parameters(), lr=0.3, momentum=0.5, weight_decay=0.1)
            for each in (model, reference)
        ]
        assert list(store.shards) == [name for name, p in model.named_parameters() if not p.is_meta]
        compare_weights(store, reference)
        for step in range(3):
            if step == 1:
                for name, trains in (("plain.first.bias", True), ("last.first.weight", False)):
                    reference.get_parameter(name).requires_grad_(trains)
                    if name in store.shards:
                        store.shards[name].parameter.requires_grad_(trains)
            for repeat in range(2 if step == 1 else 1):
                train_step(store, model, mesh, step + 5 * repeat)
                reference_step(reference, step + 5 * repeat, mesh.replicas)
            compare_gradients(store, reference)
            norm_type = (2.0, 3.0, float("inf"))[step]
            expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.05, norm_type)
            close(store.clip_grad_norm_(0.05, norm_type), expected)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=step != 1)
        compare_weights(store, reference)


LEVELS = (0, 1, 2, 3)


def test_alone_every_level_trains_like_the_model():
    trains_like_one_process(2, 2, LEVELS)


@pytest.mark.parametrize(
    ("world", "stages", "degree", "levels"),
    [
        (2, 2, 1, (3,)),
        (2, 1, 2, (0, 3)),
        (3, 1, 1, (1, 3)),
        (4, 2, 1, LEVELS),
        (4, 2, 2, (0, 2)),
        (4, 1, 2, LEVELS),
    ],
)
def test_every_level_trains_like_the_model(ranks, world, stages, degree, levels):
    ranks.run(world, trains_like_one_process, stages, degree, levels)
