"""Finds a model's repeated blocks from its structure alone."""

from collections import Counter
from collections.abc import Collection

from torch import fx, nn

from stagecut.compiler.graph.nodes import info, is_under, move_path
from stagecut.compiler.model.skeleton import Skeleton

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
#: A repeated module with more than this share of its weights in a stack of its own is a stage of blocks.
_CONTAINER_SHARE = 0.6


def count_calls(graph: fx.Graph) -> Counter[str]:
    """How often each module is called, at any depth."""
    counts: Counter[str] = Counter()

    def visit(body: fx.Graph, old: str, new: str) -> None:
        for node in body.find_nodes(op="call_module"):
            path, call = move_path(str(node.target), old, new), info(node).call
            counts[path] += 1
            if call:
                visit(call.body, call.body_path, path)

    visit(graph, "", "")
    return counts


def find_blocks(skeleton: Skeleton, experts: Collection[str], calls: Counter[str]) -> list[str]:
    """The outermost modules that are members of a list, have siblings of their class, or are called again."""
    entries = skeleton.entries

    def children(path: str) -> list[str]:
        found = dict.fromkeys(filter(None, entries[path].children.values()))
        return [child for child in found if is_under(child, path) and child not in experts]

    def is_composite(path: str) -> bool:
        return any(
            skeleton.parameters_under(child) for child in filter(None, entries[path].children.values())
        )

    def listed(path: str) -> list[str]:
        kind = entries[path].kind
        members = (
            [child for child in children(path) if is_composite(child)] if issubclass(kind, _LISTS) else []
        )
        repeats = len({entries[member].kind for member in members}) < len(members)
        return members if repeats or not issubclass(kind, nn.Sequential) else []

    def stacks_below(path: str) -> list[list[str]]:
        stack = listed(path)
        return [stack] if stack else [each for child in children(path) for each in stacks_below(child)]

    def is_container(path: str, in_list: bool) -> bool:
        stacks = stacks_below(path)
        if not in_list or not stacks:
            return bool(stacks)
        uniform = [
            member for stack in stacks if len({entries[each].kind for each in stack}) == 1 for member in stack
        ]
        inside = skeleton.size_of({name for member in uniform for name in skeleton.parameters_under(member)})
        return inside > _CONTAINER_SHARE * skeleton.size_of(skeleton.parameters_under(path))

    def search(path: str) -> list[str]:
        members, found = set(listed(path)), []
        kinds = Counter(entries[child].kind for child in children(path))
        for child in children(path):
            repeated = is_composite(child) and (kinds[entries[child].kind] > 1 or calls[child] > 1)
            is_called = entries[child].kind.forward is not nn.Module.forward
            if (child in members or repeated) and is_called and not is_container(child, child in members):
                found.append(child)
            else:
                found += search(child)
        return found

    return search("")
