"""Says what stopped a better cut, by lifting each constraint in turn and cutting again."""

from stagecut.compiler import IR, Estimator, Group, Partition, is_under
from stagecut.passes.stage_assignment.balance import Chain, best_starts
from stagecut.passes.stage_assignment.cut_moves import CutMoves

#: A stage with this many times its share of the compute has far too much.
_FAR_MORE = 1.3
#: A constraint is to blame if the slowest stage keeps less than this part of its work without it.
_CLEARLY_LESS = 0.9


def why_uneven(estimator: Estimator, chain: Chain, partition: Partition, chooser: str) -> str | None:
    """A note for the plan, if the slowest stage has far more than its share. `chooser` placed the cuts."""
    groups, total = estimator.groups, sum(work.seconds for work in estimator.work)
    shares = [work.seconds / (total or 1.0) for work in estimator.work]
    totals = CutMoves(chain, shares).totals(partition)
    slowest, limit = max(totals), _FAR_MORE / len(totals)
    if slowest <= limit:
        return None
    stage, even = totals.index(slowest), 1 / len(totals)
    parts = [f"Stage {stage} has {slowest:.0%} of the compute, where {even:.0%} would be even."]
    unpinned = Chain(chain.legal, [None] * len(groups))
    for freer in (chain, unpinned, Chain([True] * len(groups), unpinned.pins)):
        moves = CutMoves(freer, shares)
        starts = (
            best_starts(freer, partition.piece_stages, [shares] * len(partition.starts)) or partition.starts
        )
        better = moves.levelled(partition._replace(starts=starts))
        share = max(moves.totals(better))
        if share > _CLEARLY_LESS * slowest and not share <= limit < slowest:
            continue
        slowest, partition, gain = share, better, f"the slowest would have {share:.0%}."
        if freer is chain:
            paths = ", ".join(groups[start].path for start in better.starts[1:])
            parts.append(f"The cuts follow {chooser}. Cut at {paths}, {gain}")
        elif freer is unpinned:
            pins = [f"{group.path} on stage {group.pin}" for group in groups if group.pin is not None]
            parts.append(f"Without the pins ({', '.join(pins[:3])}{', ...' * (len(pins) > 3)}), {gain}")
        else:
            barred = [groups[start] for start in better.starts[1:] if groups[start].no_cut]
            parts += [f"No piece can begin at {group.path}: {group.no_cut}." for group in barred[:2]]
            parts.append(f"Otherwise {gain}")
    if slowest > limit:
        totals = CutMoves(chain, shares).totals(partition)
        heaviest = max(estimator.members(partition)[totals.index(max(totals))], key=shares.__getitem__)
        parts.append(_why_whole(estimator.ir, groups[heaviest], shares[heaviest]))
    return " ".join(parts)


def _why_whole(ir: IR, group: Group, share: float) -> str:
    subject = f"No cut falls inside {group.path or 'the model'}, which has {share:.0%}"
    details = ir.info(group.anchor) if group.anchor else None
    if details and details.call and (reason := details.call.opaque or details.leaf):
        return f"{subject}: {reason}."
    if group.is_block or any(is_under(block, group.path) for block in ir.repeated_blocks()):
        return f"{subject}: it is one group. Make finer ones with BlockGrouping(blocks=[...])."
    return f"{subject}: it is one call that reads weights, with the operations after it."
