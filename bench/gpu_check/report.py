"""The parts' records as one Markdown page."""

import collections
import math

_EMULATED = (
    "**EMULATED DEVICE: no GPU was used.** This is a rehearsal on CPUs at toy size. "
    "Its speeds say nothing about a GPU."
)
#: A test has several records, of which the latest in this order counts.
_OUTCOMES = ("not run", "unfinished", "skipped", "passed", "failed")
_SHOWN_FAILURES, _SHOWN_CHARACTERS = 20, 6000


def render(device, tests, benchmarks, is_emulated):
    parts = [device, tests, *benchmarks]
    verdict = "passed" if all(part.passed for part in parts) else "NOT passed"
    blocks = [f"# GPU check: {verdict}", *[_EMULATED] * is_emulated]
    blocks.append(", ".join(f"{key}: {value}" for each in device.records for key, value in each.items()))
    blocks.append(
        _table(["Part", "Result", "Seconds"], [[p.name, p.status, f"{p.seconds:.0f}"] for p in parts])
    )
    blocks += _tests(tests.records)
    for part in benchmarks:
        blocks += _benchmark(part.name, part.records)
    for part in parts:
        blocks += [f"## Output of {part.name}\n\n{_verbatim(each)}" for each in part.outputs]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _tests(records):
    last = {each["test"]: each for each in sorted(records, key=lambda each: _OUTCOMES.index(each["outcome"]))}
    if not last:
        return []
    by_file = collections.defaultdict(list)
    for name, each in sorted(last.items()):
        by_file[name.partition("::")[0]].append(each)
    rows = [
        [
            file,
            *(sum(each["outcome"] == outcome for each in own) for outcome in _OUTCOMES),
            f"{sum(each.get('seconds', 0) for each in own):.0f}",
        ]
        for file, own in by_file.items()
    ]
    blocks = ["## Tests", _table(["File", *map(str.capitalize, _OUTCOMES), "Seconds"], rows)]
    having = {
        outcome: [each for each in last.values() if each["outcome"] == outcome] for outcome in _OUTCOMES
    }
    reasons = collections.Counter(each["details"].removeprefix("Skipped: ") for each in having["skipped"])
    notes = [f"- {count} skipped: {reason}" for reason, count in reasons.items()]
    notes += [f"- {each['outcome']}: `{each['test']}`" for each in having["unfinished"] + having["failed"]]
    details = [f"### {each['test']}\n\n{_verbatim(each['details'])}" for each in having["failed"]]
    return [*blocks, "\n".join(notes), *details[:_SHOWN_FAILURES]]


def _benchmark(name, records):
    if not records:
        return []
    work, *trainers = records
    microbatches, rows, length = work["batch"]
    source = "the given peak" if work["is_rate_given"] else "the measured rate of large bf16 matrix products"
    about = (
        f"{work['parameters']:,} parameters. A step is {microbatches} microbatches of {rows} x {length} "
        f"tokens and AdamW's update. MFU is a share of {source}, {work['peak_rate'] / 1e12:.3g} TFLOP/s."
    )
    table = [
        [
            each["trainer"],
            f"{math.prod(work['batch']) / each['seconds']:,.0f}",
            f"{trainers[0]['seconds'] / each['seconds']:.2f}x",
            f"{work['flops'] / each['seconds'] / work['peak_rate']:.1%}",
            _mebibytes(each["peak_bytes"]),
            _mebibytes(each["planned_bytes"]),
            f"{each['distance']:.2%}" if index else "the reference",
        ]
        for index, each in enumerate(trainers)
    ]
    header = ["Trained by", "Tokens/s", "Speed", "MFU", "Peak MiB", "Plan's peak MiB", "Gradients differ by"]
    return [f"## {name}", about, _table(header, table)]


def _mebibytes(size):
    return "" if size is None else f"{size / 2**20:,.1f}"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def _verbatim(text):
    half = _SHOWN_CHARACTERS // 2
    text = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
    return "\n".join(f"    {line}".rstrip() for line in text.strip().splitlines())
