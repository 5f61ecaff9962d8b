"""Which ranks' hosts talk to each other: those whose numbers differ in one bit.

The cube holds the largest power of two of the ranks. Each rank beyond it hangs on the one that lacks its
highest bit. So a rank has at most log2(size) + 1 neighbours, and news reaches all in log2(size) + 2 hops.
"""

import functools
from typing import NamedTuple


class Hop(NamedTuple):
    peer: int
    sends: bool
    receives: bool


@functools.cache
def hops(rank: int, size: int) -> tuple[Hop, ...]:
    """Recursive doubling: a rank that passes on all it knows at each hop ends up knowing everything."""
    cube = _highest_bit(size)
    if rank >= cube:
        return Hop(rank - cube, True, False), Hop(rank - cube, False, True)
    inside = tuple(Hop(rank ^ (1 << bit), True, True) for bit in range(cube.bit_length() - 1))
    if rank + cube >= size:
        return inside
    return Hop(rank + cube, False, True), *inside, Hop(rank + cube, True, False)


def neighbours(rank: int, size: int) -> list[int]:
    return sorted({hop.peer for hop in hops(rank, size)})


def parent(rank: int) -> int:
    """The neighbour on the way to rank 0. These links make a tree, for data to or from that rank."""
    return rank - _highest_bit(rank)


def children(rank: int, size: int) -> list[int]:
    return [peer for peer in neighbours(rank, size) if peer > rank and parent(peer) == rank]


def subtree(rank: int, size: int) -> range:
    """This rank, and all whose way to rank 0 leads through it."""
    return range(rank, size, 1 << rank.bit_length())


def _highest_bit(number: int) -> int:
    return 1 << (number.bit_length() - 1)
