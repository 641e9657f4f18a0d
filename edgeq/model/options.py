"""Decodes an operator's options: a schema table for a builtin, a FlexBuffer for a custom one."""

from typing import Any

from flatbuffers import flexbuffers

from edgeq.model.flatbuffer import BadBuffer, Table
from edgeq.model.schema import Field, option_table

_MAX_CUSTOM_OPTIONS = 64


def builtin_options(code: str, number: int, table: Table | None) -> dict[str, Any]:
    """Every field of the operator's table. Like the runtimes, ignore a table of another kind."""
    expected = option_table(code)
    if table is None or number != expected.number:
        return expected.defaults
    return {field.name: _value(code, field, table) for field in expected.fields}


def _value(code: str, field: Field, table: Table) -> Any:
    if field.kind == "text":
        return table.text(field.slot)
    if field.kind.startswith("["):
        return table.numbers(field.slot, field.kind[1])
    value = table.number(field.slot, field.kind, field.default)
    if field.enum is None:
        return value
    if value not in field.enum:
        raise BadBuffer(f"a {code} operator has {value} for its {field.name}")
    return field.enum[value]


def custom_options(data: bytes) -> tuple[dict[str, Any], bytes]:
    """The numbers in a FlexBuffer map, and the bytes again if there is more to them than that."""
    try:
        entries = flexbuffers.GetRoot(data).AsMap
        if len(entries) > _MAX_CUSTOM_OPTIONS:
            return {}, data
        items = [(entries.Keys[i].AsKey, entries.Values[i]) for i in range(len(entries))]
        numbers = {key: item.Value for key, item in items if item.IsNumeric or item.IsBool}
    except Exception:  # the format is the operator's own choice, and the library has no error type
        return {}, data
    return numbers, b"" if len(numbers) == len(items) else data
