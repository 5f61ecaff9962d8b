"""Where each program uses lasting state, since one program may change what another reads."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.dataflow import own_parameters
from stagecut.compiler.graph.nodes import PYTHON_STATE, info, join_path
from stagecut.compiler.graph.state_names import in_words, kind_of, outside_name, unnamed
from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.lowering.outcome import Outcome
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.lowering.shared_arrays import share_memory
from stagecut.compiler.partition.pieces import Piece
from stagecut.compiler.private.tensors import has_values, storage_id, version_of
from stagecut.compiler.structure import Given


class StateUses:
    """Of one program."""

    def __init__(self, script: Script, pieces: list[Piece], lines: Mapping[int, list[Line]]) -> None:
        """`lines` has each piece's calls that run themselves."""
        #: For each name, the pieces that use it, with a line of source.
        self.places: dict[str, dict[int, str]] = defaultdict(dict)
        self.written: set[str] = set()
        #: What only the rank that changes it has, with an object that keeps its name from being reused.
        self.residents: dict[str, Any] = dict(script.generators)
        for piece in pieces:
            for details in map(info, piece.nodes):
                # Each microbatch keeps values of its own.
                written = [name for name in details.effects.named_state if kind_of(name) != "kept"]
                self.written.update(written)
                for name in (*details.effects.reads, *written):
                    self.places[name].setdefault(piece.index, details.origin.source)
            for line in lines[piece.index]:
                names = _tensors_in(script.lines[line.index : line.end] if line.call.guesses else (), script)
                if line.kind == "module" and line.call.depends_on_state:
                    names.add(name := join_path(line.path, PYTHON_STATE))
                    self.residents[name] = script.modules[line.path]
                for name in names:
                    self.places[name].setdefault(piece.index, line.site[1])
        self.written |= self.residents.keys()
        # Guards and rehearsals read before the step.
        self.read = _tensors_in(script.lines, script) | self.places.keys()
        lasting = (role for line in script.lines for role in line.inputs if role.outside is not None)
        self._written_outside = [
            role for role in lasting if not role.carry and outside_name(role.outside) in self.written
        ]
        assigned = {join_path(path, name) for _, path, name, _ in script.assigned}
        #: What it changes in place.
        self.overwritten = {
            name
            for name in self.written - assigned
            if kind_of(name) in (None, "tensor", "generator") and not name.endswith(PYTHON_STATE)
        }
        self.weights, self._script, self._pieces = script.weights, script, pieces
        self._aliases = script.aliases
        self._finder = functools.cache(script.finder)
        self._written_in_batch = {
            place: node for piece in pieces for place, node in piece.batch.items() if node in piece.overwrites
        }

    def memories(self, outcome: Outcome) -> Iterator[tuple[str, int]]:
        """Each name that it uses, with the memory or the generator that this microbatch has there."""
        for name, find, given in self._lasting:
            value = outcome.state[name] if name in outcome.state else outcome.given.get(given, find())
            if isinstance(value, torch.Generator):
                yield name, id(value)
            elif has_values(value) and value.numel():
                yield name, storage_id(value)

    def given_generators(self, outcome: Outcome) -> Iterator[tuple[str, Any]]:
        """Those that may be others than at lowering."""
        for name, _, given in self._lasting if self._script.generators else ():
            if kind_of(name) == "generator" and outcome.journal.knows(value := outcome.given.get(given)):
                yield name, value

    @functools.cached_property
    def _lasting(self) -> list[tuple[str, Callable[[], Any], Given | None]]:
        script, lines = self._script, self._script.lines
        roles = {
            role for line in lines for role in line.inputs if role.outside is not None and not role.carry
        }
        found: list[tuple[str, Any, Given | None]] = [
            (role.name or outside_name(role.outside), role.outside, role.given) for role in roles
        ]
        for each in (each for line in lines for each in leaves(line.arguments)) if script.generators else ():
            value, given = (each.example, each) if isinstance(each, Given) else (each, None)
            if isinstance(value, torch.Generator):
                found.append((unnamed("generator", id(value)), value, given))
        lasting = [
            (name, functools.partial(operator.getitem, (value,), 0), given) for name, value, given in found
        ]
        # Only a tensor that is no buffer is likely to be a view of a weight.
        weights = self.weights if self._may_view_weights(bool(roles)) else ()
        paths = (name for name in (*self.read, *self.written, *weights) if not kind_of(name))
        return [*lasting, *((name, find, None) for name in set(paths) if (find := self._finder(name)))]

    def _may_view_weights(self, has_outside: bool) -> bool:
        places = (name.rpartition(".") for name in self.read if not kind_of(name))
        modules = self._script.modules
        return has_outside or any(path in modules and name in vars(modules[path]) for path, _, name in places)

    def places_of(self, name: str) -> dict[int, str]:
        """As `places`, for a weight too."""
        if name not in self.weights:
            return self.places.get(name, {})
        nodes = ((piece.index, node) for piece in self._pieces for node in piece.nodes)
        return {index: info(node).origin.source for index, node in nodes if name in own_parameters(node)}

    def written_outside(self, given: Mapping[Any, Any]) -> list[torch.Tensor]:
        """The tensors outside the model that one microbatch writes to, in an order that all ranks have."""
        return [given.get(role.given, role.outside) for role in self._written_outside]

    def new_alias(self, state: Mapping[str, torch.Tensor]) -> str | None:
        """Says which of these buffers have come to share the memory of one that the graph writes to."""
        names: dict[int, set[str]] = defaultdict(set)
        for name, tensor in state.items() if self.written else ():
            names[storage_id(tensor)].add(name)
        for name in self.written & state.keys():
            if not (same := names[storage_id(state[name])]) <= {name, *self._aliases.get(name, ())}:
                return f"{' and '.join(sorted(same))} have come to share their memory"
        return None

    def require_apart(self, batch: Sequence[torch.Tensor]) -> None:
        """A step has a copy of each tensor of the batch, which no write to another tensor would reach."""
        for place, node in self._written_in_batch.items():
            # On their way to a GPU they would part for the plain model too.
            is_there = batch[place].device.type == self._script.device.type
            if is_there and any(
                share_memory(batch[place], each) for at, each in enumerate(batch) if at != place
            ):
                raise StagecutError(
                    f"The model writes in place to its input {node.name}, which shares its memory with "
                    "another tensor of the batch. Pass a `.clone()`."
                )
        given = set(map(storage_id, batch)) if self.written else ()
        for name in self.written:
            if (
                isinstance(tensor := (find := self._finder(name)) and find(), torch.Tensor)
                and storage_id(tensor) in given
            ):
                raise StagecutError(
                    f"A tensor of the batch shares its memory with {in_words(name)}, which the model writes "
                    "to. Pass a `.clone()`."
                )

    def mark_as_written(self, names: set[str]) -> None:
        """Autograd saves a copy of a tensor only if its version shows a write."""
        for find in filter(None, map(self._finder, names & self.read)):
            if isinstance(tensor := find(), torch.Tensor) and not version_of(tensor):
                torch.autograd.graph.increment_version(tensor)


def contested(programs: Collection[StateUses]) -> set[str]:
    """What one of a step's programs changes and another only reads."""
    written = {name for each in programs for name in each.written}
    return {name for each in programs for name in (each.read & written) - each.written}


def require_one_place(programs: Collection[StateUses]) -> None:
    """A piece runs its forward passes in order, but two pieces do not."""
    for name in sorted({name for each in programs for name in each.written}):
        users = [each.places[name] for each in programs if name in each.places]
        places = {piece: source for each in users for piece, source in each.items()}
        if len(places) > max(map(len, users), default=0):
            raise moved(name, "The step's microbatches use", places.values())


class Homes:
    """The stage that has each generator, and the Python state of each leaf."""

    def __init__(self, piece_stages: tuple[int, ...]) -> None:
        self._stages = piece_stages
        self._homes: dict[int, tuple[Any, set[int], str]] = {}

    def require_same(self, program: StateUses) -> None:
        self.require_at_home(program, program.residents.items())

    def require_at_home(self, program: StateUses, residents: Iterable[tuple[str, Any]]) -> None:
        for name, value in residents:
            if places := program.places.get(name):
                stages, source = {self._stages[each] for each in places}, min(places.values())
                _, home, first = self._homes.setdefault(id(value), (value, stages, source))
                if home.isdisjoint(stages):
                    raise moved(name, "This step and an earlier one use", (first, source))


def moved(name: str, who: str, sources: Iterable[str]) -> StagecutError:
    what = in_words(name).removesuffix(f".{PYTHON_STATE}")
    return StagecutError(
        f"{who} {what} on different sides of a cut ({', '.join(sorted(set(sources)))}), and it changes. "
        "Give each place in the model one of its own, or use one stage."
    )


def _tensors_in(lines: Iterable[Line], script: Script) -> set[str]:
    """The names of the lasting ones that they are given, other than weights."""
    roles = {role for line in lines for role in line.inputs if role.name or role.outside is not None}
    return {role.name or outside_name(role.outside) for role in roles} - script.weights
