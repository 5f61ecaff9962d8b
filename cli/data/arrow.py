"""Arrow's rows as the values that a JSON file of the same records would give."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def arrow_rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        readers = {field.name: reader for field in batch.schema if (reader := _reader(field.type))}
        for row in batch.to_pylist():
            yield {name: _read(readers.get(name), value) for name, value in row.items()}


def _read(reader: Callable[[Any], Any] | None, value: Any) -> Any:
    return value if reader is None or value is None else reader(value)


def _reader(kind: Any) -> Callable[[Any], Any] | None:
    """None for a type whose values are right as they are."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if types.is_struct(kind):
        # A column has one type, so each object is given the keys of all the others, as None.
        fields = {field.name: _reader(field.type) for field in kind}
        return lambda value: {
            key: _read(fields[key], item) for key, item in value.items() if item is not None
        }
    if types.is_map(kind):
        of_item = _reader(kind.item_type)
        return lambda pairs: {key: _read(of_item, item) for key, item in pairs}
    if types.is_nested(kind) and hasattr(kind, "value_type") and (inner := _reader(kind.value_type)):
        return lambda items: [_read(inner, item) for item in items]
    return None
