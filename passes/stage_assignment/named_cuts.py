"""Finds the cuts that the user named, and explains why there are none."""

from collections.abc import Sequence

from stagecut.compiler import IR, Group, StagecutError, is_under, near_matches


def named_starts(ir: IR, groups: list[Group], cuts: Sequence[str]) -> list[int]:
    starts = [0]
    for cut in cuts:
        matches = [group for group in groups if cut and is_under(group.path, cut)]
        if not matches:
            holder = next(
                (group for group in groups if cut in ir.modules and is_under(cut, group.path)), None
            )
            if holder:
                raise StagecutError(
                    f"cuts= names {cut}, which is inside the group {holder.path or 'of the whole model'}. "
                    "Cut before that group, or make finer ones with BlockGrouping(blocks=[...])."
                )
            hint = near_matches(cut, [group.path for group in groups])
            raise StagecutError(f"cuts= names {cut!r}, which begins no group. {hint}")
        later = [group for group in matches if group.index > starts[-1]]
        if not later or (later[0] is not matches[0] and later[0].occurrence == 0):
            raise StagecutError(
                f"cuts= names {cut}, which would leave the piece before it empty. "
                "List the cuts in the order in which the model runs, and leave out the first piece."
            )
        if later[0].no_cut:
            raise StagecutError(f"no piece can begin at {cut}: {later[0].no_cut}. Choose another cut.")
        starts.append(later[0].index)
    return starts


def why_no_cuts(ir: IR, groups: list[Group], pieces: int) -> str:
    most = 1 + sum(group.no_cut is None for group in groups[1:])
    if most >= pieces:
        pins = ", ".join(f"{group.path} on stage {group.pin}" for group in groups if group.pin is not None)
        return f"no cut into {pieces} pieces keeps these pins: {pins}. Pin groups in the order that they run."
    reasons = [f"No piece can begin at {group.path}: {group.no_cut}." for group in groups if group.no_cut][:3]
    has_leaf = False
    for group in groups:
        call = ir.info(group.anchor).call if group.anchor else None
        holds_blocks = not group.path or any(is_under(block, group.path) for block in ir.repeated_blocks())
        if call and call.opaque and holds_blocks:
            reasons.append(f"{group.path or 'The model'} is one leaf because {call.opaque}.")
            reasons.append(call.fix)
            has_leaf = True
    return " ".join(
        [
            f"{pieces} pieces (stages x chunks) were asked for,",
            f"but the model can be cut into at most {most}.",
            *reasons,
            "Or use fewer stages."
            if has_leaf
            else "Use fewer stages, or finer groups with BlockGrouping(blocks=[...]).",
        ]
    )
