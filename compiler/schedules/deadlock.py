"""The strict NCCL model: one queue of batches per rank, and no send completes without its receive."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

import networkx as nx

from stagecut.compiler.collectives.experts import SAME_EXPERT_CALLS
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.axes import EXPERT
from stagecut.compiler.schedules.actions import Action, Exchange, Kind, Link, Transfer

Instruction = Action | Exchange
#: For each (sending stage, receiving stage): the transfers in posting order, with their batch's start node.
_Posts = defaultdict[tuple[int, int], list[tuple[Transfer, int]]]


def ends_of(transfer: Transfer) -> tuple[int, int]:
    """The piece that sends and the piece that receives."""
    return (transfer.target, transfer.source) if transfer.backward else (transfer.source, transfer.target)


class Traffic:
    """The transfers between stages that each action receives and sends."""

    def __init__(self, piece_stages: Sequence[int], links: Iterable[Link]) -> None:
        self._arriving: list[list[Link]] = [[] for _ in piece_stages]
        self._leaving: list[list[Link]] = [[] for _ in piece_stages]
        for link in links:
            if piece_stages[link.source] != piece_stages[link.target]:
                self._arriving[link.target].append(link)
                self._leaving[link.source].append(link)

    def receives(self, action: Action) -> list[Transfer]:
        return self._transfers(action, self._arriving, self._leaving)

    def sends(self, action: Action) -> list[Transfer]:
        return self._transfers(action, self._leaving, self._arriving)

    @staticmethod
    def _transfers(action: Action, values: list[list[Link]], gradients: list[list[Link]]) -> list[Transfer]:
        kind, piece, microbatch = action
        if kind is Kind.FORWARD:
            return [Transfer(source, target, microbatch, False) for source, target, _ in values[piece]]
        if kind is Kind.WEIGHT_GRAD:
            return []
        return [
            Transfer(source, target, microbatch, True) for source, target, back in gradients[piece] if back
        ]


def check_deadlock(steps: Sequence[Sequence[Instruction]], links: Iterable[Link]) -> None:
    """Refuse steps that hang, or deliver the wrong tensor, under the strict model.

    Collectives inside actions add no cycle once `check_collectives` has passed. The ranks of an axis run
    these same steps, so a cycle through several of them is also a cycle in one. And if a collective queues
    behind an earlier exchange, so does every later exchange, which is the only way that another stage can
    wait for that action.
    """
    stage_of = {
        step.piece: stage for stage, own in enumerate(steps) for step in own if isinstance(step, Action)
    }
    links = list(links)
    for piece in range(1 + max([*stage_of, *(link.target for link in links)], default=-1)):
        if piece not in stage_of:
            raise StagecutError(f"No stage runs piece {piece}. Give steps for every piece.")
    graph = _WaitGraph([stage_of[piece] for piece in sorted(stage_of)], links)
    for stage, own in enumerate(steps):
        graph.add_stage(stage, own)
    graph.match_transfers()
    if cycle := graph.find_cycle():
        raise StagecutError(
            "These transfers deadlock on NCCL. Each line waits for the next, and the last for the first:\n"
            + "".join(f"  {line}\n" for line in cycle)
            + "Post opposing transfers in one batch, or in the same order on both stages."
        )


def check_collectives(axis: str, by_rank: Mapping[int, Sequence[str]]) -> None:
    """A backend matches collectives by their order alone, so each rank of an axis must make the same."""
    for made in zip_longest(*by_rank.values(), fillvalue="no more collectives"):
        if len(set(made)) > 1:
            ways = " and ".join(f"rank {rank} to {each}" for rank, each in zip(by_rank, made, strict=True))
            fix = SAME_EXPERT_CALLS if axis == EXPERT else "Have the passes do the same on every rank."
            raise StagecutError(
                f"The ranks of {axis} would hang, as they come to different steps: {ways}. {fix}"
            )


class _WaitGraph:
    """An action is one node. An exchange is two in a row: it heads its queue, then it completes."""

    def __init__(self, piece_stages: list[int], links: list[Link]) -> None:
        self.piece_stages = piece_stages
        self.traffic = Traffic(piece_stages, links)
        self.steps: list[tuple[int, Instruction]] = []
        self.waits: list[list[int]] = []
        self.sends: _Posts = defaultdict(list)
        self.receives: _Posts = defaultdict(list)

    def _add(self, stage: int, step: Instruction, waits: list[int]) -> int:
        self.steps.append((stage, step))
        self.waits.append(waits)
        return len(self.waits) - 1

    def add_stage(self, stage: int, steps: Sequence[Instruction]) -> None:
        last_action: list[int] = []
        last_exchange: list[int] = []
        unsent: set[Transfer] = set()
        unused: dict[Transfer, int] = {}
        for step in steps:
            if isinstance(step, Action):
                waits = list(last_action)
                for transfer in self.traffic.receives(step):
                    if transfer not in unused:
                        raise _misplaced(stage, f"runs {step} before it posts the receive of", transfer)
                    waits.append(unused.pop(transfer))
                last_action = [self._add(stage, step, waits)]
                unsent.update(self.traffic.sends(step))
                continue
            start = self._add(stage, step, last_action + last_exchange)
            last_exchange = [self._add(stage, step, [start])]
            for transfer in step.sends:
                if transfer not in unsent:
                    raise _misplaced(stage, "has not computed, or has already sent,", transfer)
                unsent.remove(transfer)
                self.sends[stage, self.piece_stages[ends_of(transfer)[1]]].append((transfer, start))
            for transfer in step.receives:
                unused[transfer] = start + 1
                self.receives[self.piece_stages[ends_of(transfer)[0]], stage].append((transfer, start))
        if unsent:
            raise _misplaced(stage, "never sends", min(unsent))
        if unused:
            raise _misplaced(stage, "receives but never uses", min(unused))

    def match_transfers(self) -> None:
        """NCCL has no tags: the n-th send to a peer meets that peer's n-th receive."""
        for pair in sorted({*self.sends, *self.receives}):
            for send, receive in zip_longest(self.sends[pair], self.receives[pair]):
                if send is None or receive is None or send[0] != receive[0]:
                    sent, expected = (_name(post[0]) if post else "nothing" for post in (send, receive))
                    raise StagecutError(
                        f"Stage {pair[0]} sends {sent} where stage {pair[1]} expects {expected}. "
                        "Post the transfers between two stages in the same order on both."
                    )
                self.waits[send[1] + 1].append(receive[1])
                self.waits[receive[1] + 1].append(send[1])

    def find_cycle(self) -> list[str]:
        # Run what can run on plain lists first: building the whole graph in networkx is several times slower.
        blockers = [len(waits) for waits in self.waits]
        waiters: list[list[int]] = [[] for _ in self.waits]
        for node, waits in enumerate(self.waits):
            for awaited in waits:
                waiters[awaited].append(node)
        runnable = [node for node, count in enumerate(blockers) if not count]
        while runnable:
            for node in waiters[runnable.pop()]:
                blockers[node] -= 1
                if not blockers[node]:
                    runnable.append(node)
        stuck = nx.DiGraph(
            (node, awaited) for node, waits in enumerate(self.waits) for awaited in waits if blockers[awaited]
        )
        if not stuck:
            return []
        cycle = dict.fromkeys(self.steps[node] for node, _ in nx.find_cycle(stuck, min(stuck)))
        return [f"stage {stage}: {_describe(step)}" for stage, step in cycle]


def _name(transfer: Transfer) -> str:
    sender, receiver = ends_of(transfer)
    payload = "gradients" if transfer.backward else "values"
    return f"{payload} {sender}->{receiver} of microbatch {transfer.microbatch}"


def _describe(step: Instruction) -> str:
    if isinstance(step, Action):
        return str(step)
    return ", ".join(
        [f"send {_name(t)}" for t in step.sends] + [f"receive {_name(t)}" for t in step.receives]
    )


def _misplaced(stage: int, fault: str, transfer: Transfer) -> StagecutError:
    return StagecutError(
        f"Stage {stage} {fault} {_name(transfer)}. Post each transfer once on each side: "
        "the send after the action that computes it, the receive before the action that uses it."
    )
