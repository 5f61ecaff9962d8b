"""Prints a plan's data for a person to read."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from stagecut.compiler.errors import printable
from stagecut.compiler.ir.printing import format_override
from stagecut.compiler.model.axes import DATA, STAGE
from stagecut.compiler.model.layouts import even_ranges

_FIRST_NUMBER = re.compile(r"(?<![^.])(\d+)(?![^.])")
#: With more stages than this, alike ones are told once.
_FEW_STAGES = 4


def format_plan(plan: dict[str, Any], each_group: bool, inside: list[list[str]] | None) -> str:
    lines = [*_header(plan), f"verdict: {verdict(plan)}"]
    stage_of = {piece: stage["index"] for stage in plan["stages"] for piece in stage["pieces"]}
    width = max(len(group["path"]) + len(group["class"]) for group in plan["groups"]) + 10
    for stage, *alike in ([each] for each in plan["stages"]) if each_group else alike_stages(plan):
        load = f"{stage['compute_share']:.1%} of compute"
        lines += ["", f"stage {stage['index']}: {short_count(stage['parameters'])} parameters, {load}"]
        for piece in stage["pieces"]:
            if len(stage["pieces"]) > 1:
                lines.append(f"  piece {piece}")
            groups = [group for group in plan["groups"] if group["piece"] == piece]
            for run in ([group] for group in groups) if each_group else fold_runs(groups):
                label = _label(run).ljust(width)
                if each_group:
                    label = f"{run[0]['index']:>3}  {label}stage {stage['index']}"
                size, share = (
                    sum(each["parameters"] for each in run),
                    sum(each["compute_share"] for each in run),
                )
                lines.append(f"  {label}{short_count(size):>9}{share:>8.1%}")
                lines += [f"         {line}" for line in inside[run[0]["index"]]] if inside else []
            for transfer in plan["transfers"]:
                if transfer["source_piece"] == piece:
                    lines += _transfer(transfer, stage_of, len(stage_of) > len(plan["stages"]))
        lines += [f"  recomputes {_paths(stage['recomputed'])}"] * bool(stage["recomputed"])
        lines += [f"  offloads {_paths(stage['offloaded'])}"] * bool(stage["offloaded"])
        lines += ["", *told_alike(stage, alike)] if alike else []
    footer = _footer(plan)
    return "\n".join(map(printable, [*lines, *([""] if footer else []), *footer, "", *_prediction(plan)]))


def verdict(plan: dict[str, Any]) -> str:
    prediction, peak, cluster = plan["prediction"], peak_of(plan), plan["cluster"]
    speed = f"{prediction['tokens_per_second']:,.0f} tokens/s at {prediction['mfu']:.0%} MFU"
    if not cluster:
        return f"{speed}, and {short_bytes(peak)} on the fullest rank"
    room = f"{short_bytes(peak)} of {short_bytes(cluster['usable_memory'])} usable"
    if host := peak_of(plan, "host"):
        room += f", and {short_bytes(host)} of the host's {short_bytes(cluster['host_memory'])} for each rank"
    if not fits(plan):
        return f"does NOT fit, with {room}; it would give {speed}"
    return f"fits, with {room}; {speed}"


def fits(plan: dict[str, Any]) -> bool:
    """For a plan with a cluster."""
    room = {"peak": plan["cluster"]["usable_memory"], "host": plan["cluster"]["host_memory"]}
    return all(peak_of(plan, part) <= most for part, most in room.items())


def one_line(plan: dict[str, Any]) -> str:
    job = _header(plan)[1].removeprefix("planned for ")
    return printable(f"{plan['model']} in {_plural(len(plan['stages']), 'stage')} on {job}: {verdict(plan)}")


def peak_of(plan: dict[str, Any], part: str = "peak") -> int:
    return max(int(stage["memory"][part]) for stage in plan["stages"])


def spent_on(plan: dict[str, Any], besides: str = "", most: int | None = None) -> str:
    """What takes a hundredth of the step or more."""
    step, causes = plan["prediction"]["step_seconds"], plan["prediction"]["seconds"]
    shares = {cause: seconds / step for cause, seconds in causes.items() if cause != besides}
    parts = [f"{cause} {share:.0%}" for cause, share in shares.items() if share >= 0.01]
    return ", ".join(parts[:most])


def source_of_times(plan: dict[str, Any]) -> str:
    if plan["prediction"]["measured"]:
        return f"measured on this {'GPU' if plan['device'] == 'cuda' else 'CPU'}"
    if cluster := plan["cluster"]:
        return f"estimated for {cluster['nodes']} x {cluster['gpus_per_node']} {cluster['name']}"
    return f"estimated for {'an H100' if plan['device'] == 'cuda' else 'a typical CPU'}"


def alike_stages(plan: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """Stages whose pieces hold the same kinds of groups, and send the same tensors."""
    if len(plan["stages"]) <= _FEW_STAGES:
        return [[stage] for stage in plan["stages"]]
    contents: dict[int, list[Any]] = defaultdict(list)
    for group in plan["groups"]:
        contents[group["piece"]].append((group["class"], group["parameters"]))
    for transfer in plan["transfers"]:
        contents[transfer["source_piece"]] += [
            (each["dtype"], *each["shape"]) for each in transfer["tensors"]
        ]
    alike = defaultdict(list)
    for stage in plan["stages"]:
        alike[tuple(tuple(contents[piece]) for piece in stage["pieces"])].append(stage)
    return list(alike.values())


def told_alike(first: dict[str, Any], others: list[dict[str, Any]]) -> list[str]:
    def paths(key: str) -> str:
        return _paths(sorted((path for stage in others for path in stage[key]), key=_by_number))

    named = _stages([stage["index"] for stage in others])
    lines = [f"{named}: like stage {first['index']}, with {paths('modules')}"]
    lines += [f"  recomputes {paths('recomputed')}"] * any(stage["recomputed"] for stage in others)
    return lines + [f"  offloads {paths('offloaded')}"] * any(stage["offloaded"] for stage in others)


def _by_number(path: str) -> list[str]:
    return [part.zfill(9) if part.isdecimal() else part for part in path.split(".")]


def _paths(paths: list[str]) -> str:
    """With the blocks' numbers in ranges, as in `layers.0-3,8`."""
    return ", ".join(folded for folded, _ in _across_blocks([{"path": path} for path in paths], ()))


def _prediction(plan: dict[str, Any]) -> list[str]:
    prediction, stages = plan["prediction"], plan["stages"]
    seconds, source = prediction["step_seconds"], source_of_times(plan)
    step = f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
    fullest = max(stages, key=lambda stage: stage["memory"]["peak"])
    is_long = len(stages) > 2 * _FEW_STAGES
    shown = [each for each in stages if not is_long or each in (*stages[:2], fullest, stages[-1])]
    parts = [part for part in stages[0]["memory"] if part != "host" or peak_of(plan, "host")]
    rows = [["memory per rank", "ranks", *parts]]
    rows[0][rows[0].index("optimizer")] = plan["optimizer"]
    for stage in shown:
        ranks = "-".join(map(str, dict.fromkeys([stage["ranks"][0], stage["ranks"][-1]])))
        rows.append(
            [f"  stage {stage['index']}", ranks, *(short_bytes(stage["memory"][part]) for part in parts)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    lines += [f"  the other {len(stages) - len(shown)} need no more than stage {fullest['index']}"] * is_long
    lines.append(f"predicted step: {step}, {prediction['idle_share']:.1%} idle ({source})")
    lines.append(f"spent on: {spent_on(plan)}")
    if plan["world_size"] == 1 and added_axes(plan):
        lines.append("One process holds all weights whole. Times and activations are those of one rank.")
    if plan["world_size"] == 1 and len(stages) > 1:
        lines.append("These figures are for a process per stage. One process runs and holds all stages.")
    return lines


def added_axes(plan: dict[str, Any]) -> list[str]:
    return [f"{name} {size}" for name, size in plan["mesh"].items() if name not in (STAGE, DATA) and size > 1]


def _header(plan: dict[str, Any]) -> list[str]:
    stages, microbatch = len(plan["stages"]), plan["microbatch"]
    world, mesh = plan["world_size"], plan["mesh"]
    parts = [*([_plural(mesh[DATA], "replica")] if world > 1 else []), *added_axes(plan)]
    job = ("one process" if world == 1 else f"{world} processes") + (f" ({' x '.join(parts)})" * bool(parts))
    options = [job, f"{_plural(plan['microbatches'], 'microbatch', 'es')}", f"schedule {plan['schedule']}"]
    options += [f"zero {plan['zero']}", *filter(None, [plan["precision"]])]
    tensors = ", ".join(f"{name} {spec}" for name, spec in microbatch["tensors"])
    return [
        f"{plan['model']}: {short_count(plan['parameters'])} parameters in {_plural(stages, 'stage')}",
        f"planned for {', '.join(options)}",
        f"microbatch{' (assumed; pass example= to set it)' if microbatch['assumed'] else ''}: {tensors}",
    ]


def _transfer(transfer: dict[str, Any], stage_of: dict[int, int], name_pieces: bool) -> list[str]:
    piece = transfer["target_piece"]
    receiver = f"stage {stage_of[piece]}" + (f" (piece {piece})" if name_pieces else "")
    if stage_of[piece] == stage_of[transfer["source_piece"]]:
        receiver = f"piece {piece}, on the same stage"
    return [
        f"  -> {receiver}: {each['dtype']}{each['shape']} from {each['from']}, {short_bytes(each['bytes'])}"
        + ("" if each["gradient"] else ", no gradient")
        for each in transfer["tensors"]
    ]


def _footer(plan: dict[str, Any]) -> list[str]:
    lines = [f"tied: {' = '.join(each['names'])} on {_stages(each['stages'])}" for each in plan["tied"]]
    lines += [*expert_lines(plan["experts"]), *layout_lines(plan)]
    lines += [
        f"leaf: {folded_paths(run)} is not traced: {run[0]['reason']}"
        for run in fold_runs(plan["leaves"], ("reason",))
    ]
    return [*lines, *map(format_override, plan["overrides"]), *plan["notes"]]


def _across_blocks(
    rows: list[dict[str, Any]], same: tuple[str, ...]
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """The rows that agree in `same` and whose paths differ only in their block's number, under one path."""
    alike: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for row in rows:
        around = tuple(_FIRST_NUMBER.split(row["path"], maxsplit=1)[::2])
        alike.setdefault((around, *(str(row[key]) for key in same)), []).append(row)
    for (around, *_), members in alike.items():
        numbers = [{"path": found[0]} for each in members if (found := _FIRST_NUMBER.search(each["path"]))]
        yield ",".join(map(folded_paths, fold_runs(numbers, ()))).join(around), members


def layout_lines(plan: dict[str, Any]) -> Iterator[str]:
    for paths, (row, *_) in _across_blocks(plan["layouts"], ("axis", "dim", "ranges")):
        if row["dim"] is None:
            yield f"summed on {row['axis']}: the gradient of {paths}"
            continue
        shares = [_few([f"{start}:{stop}" for start, stop in own], ",") or "none" for own in row["ranges"]]
        yield f"sharded on {row['axis']}: {paths}, dimension {row['dim']} ({_few(shares, ' | ')})"
    for row in plan["collectives"]:
        yield (
            f"collectives: {row['kind']} on {row['axis']}, {row['forward']} forward and {row['backward']} "
            f"backward for each microbatch, in which a rank sends {short_bytes(row['bytes'])}"
        )


def _few(items: list[str], separator: str) -> str:
    return separator.join(items if len(items) <= 4 else [*items[:2], "...", items[-1]])


def expert_lines(layers: list[dict[str, Any]]) -> list[str]:
    lines = []
    for paths, members in _across_blocks(layers, ("count", "degree")):
        count, degree = members[0]["count"], members[0]["degree"]
        stages = sorted({stage for each in members for stage in each["stages"]})
        share = count // degree
        spans = [f"{own[0]}-{own[-1]}" if share > 1 else str(own[0]) for (own,) in even_ranges(count, degree)]
        held = (
            f"{share} on each of {degree} ranks ({_few(spans, ' | ')})" if degree > 1 else "not partitioned"
        )
        lines.append(f"experts: {paths or 'the model'} on {_stages(stages)}: {count} experts, {held}")
    return lines


def fold_runs(
    rows: Iterable[dict[str, Any]], same: tuple[str, ...] = ("class",)
) -> list[list[dict[str, Any]]]:
    """Neighbours that agree in `same`, and whose paths are equal or count up in one place."""
    runs: list[list[dict[str, Any]]] = []
    for row in rows:
        run = runs[-1] if runs else None
        if run and all(run[0][key] == row[key] for key in same) and _continues(run, row["path"]):
            run.append(row)
        else:
            runs.append([row])
    return runs


def _differences(left: str, right: str) -> list[tuple[str, str]]:
    pairs = itertools.zip_longest(left.split("."), right.split("."), fillvalue="")
    return [(old, new) for old, new in pairs if old != new]


def _continues(run: list[dict[str, Any]], path: str) -> bool:
    changes = _differences(run[0]["path"], path)
    if len(changes) != 1:
        return not changes and run[-1]["path"] == path
    old, new = changes[0]
    return (
        old.isdecimal() and new == str(int(old) + len(run)) and len({row["path"] for row in run}) == len(run)
    )


def folded_paths(run: list[dict[str, Any]]) -> str:
    pairs = zip(run[0]["path"].split("."), run[-1]["path"].split("."), strict=True)
    return ".".join(first if first == last else f"{first}-{last}" for first, last in pairs) or "the model"


def _label(run: list[dict[str, Any]]) -> str:
    return f"{folded_paths(run)} {run[0]['class']}" + (f" x{len(run)}" if len(run) > 1 else "")


def _stages(stages: list[int]) -> str:
    runs = fold_runs([{"path": str(each)} for each in stages], ())
    numbers = map(folded_paths, runs) if len(stages) > _FEW_STAGES else map(str, stages)
    return f"stage{'s' * (len(stages) > 1)} {', '.join(numbers)}"


def _plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{ending * (count != 1)}"


def short_count(count: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= size:
            return f"{count / size:.1f}{suffix}"
    return str(int(count))


def short_bytes(count: float) -> str:
    for size, suffix in ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if count >= size:
            return f"{count / size:.1f} {suffix}"
    return f"{int(count)} B"
