"""Draws a plan as HTML that needs no script or network, for a file or a notebook."""

from collections.abc import Iterable
from typing import Any, Protocol

from stagecut.compiler.cost.estimates import Prediction
from stagecut.compiler.ir.printing import format_override
from stagecut.compiler.model.axes import CONTEXT, DATA
from stagecut.compiler.plan.markup import Markup, div, duration, heading, legend, span, styled, tag
from stagecut.compiler.plan.text import (
    alike_stages,
    expert_lines,
    fold_runs,
    folded_paths,
    layout_lines,
    short_bytes,
    short_count,
    source_of_times,
    spent_on,
    told_alike,
    verdict,
)

_MEMORY_PARTS = ("parameters", "gradients", "optimizer", "activations")
_ACTIONS = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}
_SHARDED = {1: "optimizer state", 2: "optimizer state and gradients", 3: "all weights and their state"}
#: A browser draws this many at once, and more would each be thinner than a pixel.
_MOST_ACTIONS = 6000
#: A row of this many has room for their numbers. A longer step's two ends are drawn again, larger.
_LEGIBLE_ACTIONS = 48

Data = dict[str, Any]


class Drawable(Protocol):
    _prediction: Prediction

    def to_dict(self) -> Data: ...
    def timeline(self) -> list[list[Data]]: ...


def render(plan: Drawable) -> str:
    """One element with its own styles, to put in a page's body."""
    return styled(parts_of(plan))


def parts_of(plan: Drawable) -> list[Markup]:
    data = plan.to_dict()
    return [
        *_summary(data),
        *_timeline(data, plan.timeline(), plan._prediction),
        *_memory(data),
        heading("Stages", "the shading is each row's share of its stage's compute"),
        div("stages", *(_stage(data, *alike) for alike in alike_stages(data))),
        *_notes(data),
    ]


def _summary(data: Data) -> list[Markup]:
    prediction, microbatch = data["prediction"], data["microbatch"]
    facts = {
        "parameters": short_count(data["parameters"]),
        "stages": len(data["stages"]),
        "processes": data["world_size"],
        **{f"{name} ranks": size for name, size in list(data["mesh"].items())[1:] if size > 1},
        "microbatches": data["microbatches"],
        "schedule": data["schedule"],
        "ZeRO level": data["zero"],
        "precision": data["precision"] or "as built",
        "predicted step": duration(prediction["step_seconds"]),
        "predicted idle": f"{prediction['idle_share']:.1%}",
    }
    tensors = ", ".join(f"{name} {spec}" for name, spec in microbatch["tensors"])
    remarks = f"Microbatch{' (assumed)' * microbatch['assumed']}: {tensors}."
    remarks += f" Times are {source_of_times(data)}, and are spent on {spent_on(data)}."
    if data["world_size"] == 1 and len(data["stages"]) > 1:
        remarks += " Figures are for a process per stage; one process runs and holds all stages."
    cards = (div("fact", tag("b", "", str(value)), div("soft", name)) for name, value in facts.items())
    return [
        div("title", data["model"], role="heading", **{"aria-level": "1"}),
        div("verdict", f"Predicted: {verdict(data)}."),
        div("facts", *cards),
        div("soft", remarks),
    ]


def _stage(data: Data, stage: Data, *alike: Data) -> Markup:
    ranks = stage["ranks"]
    size = f"{short_count(stage['parameters'])} parameters, {stage['compute_share']:.1%} of compute"
    held_by = f" rank{'s' * (len(ranks) > 1)} {_range(ranks[0], ranks[-1])}"
    parts = [tag("b", "", f"Stage {stage['index']}"), tag("span", "soft", held_by), div("soft", size)]
    stage_of = {piece: each["index"] for each in data["stages"] for piece in each["pieces"]}
    for piece in stage["pieces"]:
        if len(stage["pieces"]) > 1:
            parts.append(div("piece", f"Piece {piece}"))
        runs = fold_runs(group for group in data["groups"] if group["piece"] == piece)
        parts += [_run(run, stage["compute_share"]) for run in runs]
        for transfer in data["transfers"]:
            if transfer["source_piece"] == piece:
                target = transfer["target_piece"]
                receiver = f"piece {target}" if target in stage["pieces"] else f"stage {stage_of[target]}"
                parts += [_sent(each, receiver) for each in transfer["tensors"]]
    if recomputed := [{"path": path} for path in stage["recomputed"]]:
        parts.append(div("aside", "Recomputes ", _paths(recomputed)))
    if offloaded := [{"path": path} for path in stage["offloaded"]]:
        parts.append(div("aside", "Offloads ", _paths(offloaded)))
    if stage["memory"]["host"]:
        parts.append(
            div("aside", f"Each rank keeps up to {short_bytes(stage['memory']['host'])} on the host.")
        )
    layers = [layer for layer in data["experts"] if stage["index"] in layer["stages"]]
    parts += [
        div("aside", line)
        for line in expert_lines([{**layer, "stages": [stage["index"]]} for layer in layers])
    ]
    if data["zero"] and data["mesh"][DATA] * data["mesh"][CONTEXT] > 1 and len(ranks) > 1:
        parts.append(div("aside", f"These ranks shard {_SHARDED[data['zero']]}."))
    parts += [div("aside", line) for line in told_alike(stage, list(alike))] if alike else []
    return div("stage", *parts)


def _run(run: list[Data], stage_share: float) -> Markup:
    share, size = (sum(group[key] for group in run) for key in ("compute_share", "parameters"))
    kind = run[0]["class"] + (f" x{len(run)}" if len(run) > 1 else "")
    details = div("soft", f"{kind}, {short_count(size)}, {share:.1%}")
    return div("run", _paths(run), details, style=f"--share:{share / (stage_share or 1):.1%}")


def _sent(tensor: Data, receiver: str) -> Markup:
    what = f"To {receiver}: {tensor['dtype']}{tensor['shape']}"
    remark = f"{short_bytes(tensor['bytes'])} from {tensor['from']}" + ", no gradient" * (
        not tensor["gradient"]
    )
    return div("aside sent", what, div("soft", remark))


def _memory(data: Data) -> list[Markup]:
    memories = [stage["memory"] for stage in data["stages"]]
    scale = max(max(each["peak"], sum(each[part] for part in _MEMORY_PARTS)) for each in memories) or 1
    names = {part: part for part in _MEMORY_PARTS} | {"optimizer": f"{data['optimizer']} state"}
    rows = []
    for index, memory in enumerate(memories):
        sizes = {part: memory[part] for part in _MEMORY_PARTS}
        if (rest := memory["peak"] - sum(sizes.values())) > 0:
            sizes["other"], names["other"] = rest, "working buffers"
        spans, start = [], 0
        for part, size in sizes.items():
            label, title = tag("span", "size", short_bytes(size)), f"{names[part]}: {short_bytes(size)}"
            spans.append(span(part, start / scale, size / scale, label, title))
            start += size
        rows.append(_row(index, spans, short_bytes(memory["peak"])))
    return [heading("Memory per rank", "the predicted peak"), legend(names), div("memory", *rows)]


def _timeline(data: Data, timeline: list[list[Data]], prediction: Prediction) -> list[Markup]:
    step, passes = prediction.seconds, prediction.simulation.step_seconds
    starts = sorted(action["start"] for actions in timeline for action in actions)
    window = starts[_MOST_ACTIONS] or step if len(starts) > _MOST_ACTIONS else step
    remark = "one step" if window == step else f"the first {duration(window)} of a step"
    remark += "; numbers are microbatches, and gaps are idle time"
    if any(len(stage["pieces"]) > 1 for stage in data["stages"]):
        remark += "; every other piece of a stage is darker"
    used = {action["kind"] for actions in timeline for action in actions}
    names = {kind: name for kind, name in _ACTIONS.items() if kind in used}
    names |= {"other": "exchange with replicas and tied copies", "update": "optimizer"}

    def drawn(classes: str, begin: float, end: float) -> Markup:
        rows, width = [], end - begin
        idle_shares = prediction.simulation.stage_idle_shares
        for stage, actions, idle in zip(data["stages"], timeline, idle_shares, strict=True):
            shown = [action for action in actions if action["end"] >= begin and action["start"] < end]
            spans = [_action(each, stage["pieces"].index(each["piece"]), begin, width) for each in shown]
            # What a stage exchanges after its last action is in its busy time, but is no action.
            closing = (1 - idle) * passes - sum(action["end"] - action["start"] for action in actions)
            for kind, start, seconds in (
                ("other", actions[-1]["end"], closing),
                ("update", passes, step - passes),
            ):
                if seconds > step * 1e-6 and start < end:
                    title = f"{names[kind]}: {duration(seconds)}"
                    spans.append(span(kind, (start - begin) / width, seconds / width, Markup(), title))
            rows.append(_row(stage["index"], spans, f"{idle:.0%} idle" * (classes == "timeline")))
        times = (begin + width * share for share in (0, 0.5, 1))
        ticks = (tag("span", "", duration(each) if each else "0") for each in times)
        return div(classes, *rows, div("row soft", div("label"), div("axis", *ticks), div("total")))

    parts = [heading(f"Schedule: {data['schedule']}", remark), legend(names), drawn("timeline", 0, window)]
    if (most := max(map(len, timeline))) > 1.5 * _LEGIBLE_ACTIONS:
        width = passes * _LEGIBLE_ACTIONS / most
        parts += [heading("As the pipeline fills"), drawn("enlarged", 0, width)]
        parts += [heading("As it drains"), drawn("enlarged", passes - width, passes)]
    return parts


def _action(action: Data, chunk: int, begin: float, window: float) -> Markup:
    kind, seconds = action["kind"], action["end"] - action["start"]
    title = (
        f"{_ACTIONS[kind]}, piece {action['piece']}, microbatch {action['microbatch']}: {duration(seconds)}"
    )
    label = tag("span", "index", str(action["microbatch"]))
    return span(
        kind + " later" * (chunk % 2), (action["start"] - begin) / window, seconds / window, label, title
    )


def _notes(data: Data) -> list[Markup]:
    notes = [
        f"Tied: {' = '.join(each['names'])}, held by stage {' and '.join(map(str, each['stages']))}."
        for each in data["tied"]
    ]
    notes += [
        f"{folded_paths(run)} is not traced: {run[0]['reason']}"
        for run in fold_runs(data["leaves"], ("reason",))
    ]
    notes += [*layout_lines(data), *map(format_override, data["overrides"]), *data["notes"]]
    return [heading("Notes"), *(div("aside", note) for note in notes)] if notes else []


def _row(stage: int, spans: Iterable[Markup], total: str) -> Markup:
    return div("row", div("label", f"Stage {stage}"), div("track", *spans), div("total", total))


def _paths(rows: list[Data]) -> Markup:
    return tag("span", "path", ", ".join(map(folded_paths, fold_runs(rows, ()))))


def _range(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"
