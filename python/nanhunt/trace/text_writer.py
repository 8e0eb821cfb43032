"""The text form of a trace: one JSON object, with a line for each entry of its lists."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanhunt.trace.counts import Counts
from nanhunt.trace.dtypes import decode
from nanhunt.trace.graph import NONE, Graph, StoredTensor
from nanhunt.trace.json_numbers import to_json


def write_text(graph: Graph, path: Path) -> None:
    fields = {"summary": graph.summary, **graph.json()}
    fields["ops"] = list(_ops(graph, first_value=len(fields["leaves"])))
    fields["tensors"] = [_tensor(tensor) for tensor in graph.tensors]
    members = [f'"{name}": {_lines(value)}' for name, value in fields.items()]
    path.write_text("{\n" + ",\n".join(members) + "\n}\n", encoding="utf-8", errors="replace")


def _lines(value: Any) -> str:
    if not isinstance(value, list) or not value:
        return to_json(value)
    return "[\n  " + ",\n  ".join(to_json(entry) for entry in value) + "\n]"


def _tensor(tensor: StoredTensor) -> dict[str, Any]:
    values = decode(tensor.read(), tensor.dtype).tolist() if tensor.size else []
    return {**tensor.json(), "values": values}


def _rows(columns: dict[str, Any], prefix: str) -> Iterator[dict[str, Any]]:
    names = [name for name in columns if name.startswith(prefix)]
    keys = [name.removeprefix(prefix) for name in names]
    for row in zip(*(columns[name].tolist() for name in names), strict=True):
        yield dict(zip(keys, row, strict=True))


def _ops(graph: Graph, first_value: int) -> Iterator[dict[str, Any]]:
    columns = graph.columns()
    operands = _rows(columns, "operand_")
    results = enumerate(_rows(columns, "result_"), start=first_value)
    for row in _rows(columns, "op_"):
        op = {name: row[name] for name in ("site", "body", "forward") if row[name] != NONE}
        if row["iteration"] != NONE:
            op["iteration"] = graph.iterations.entries[row["iteration"]]
        op["operands"] = [_operand(graph, next(operands)) for _ in range(row["operands"])]
        op["results"] = [_result(graph, *next(results)) for _ in range(row["results"])]
        yield op


def _operand(graph: Graph, row: dict[str, Any]) -> dict[str, Any]:
    layout = graph.layouts.entries[row["layout"]]
    place = {"shape": layout["shape"], "strides": layout["strides"], "offset": row["offset"]}
    return {"value": row["value"], **place}


def _result(graph: Graph, value: int, row: dict[str, Any]) -> dict[str, Any]:
    result = {"value": value, **graph.layouts.entries[row["layout"]], "offset": row["offset"]}
    if row["base"] != NONE:
        result["base"] = row["base"]
    if row["nan"] != NONE:
        max_abs = None if row["max_abs"] == NONE else row["max_abs"]
        result["recorded"] = Counts(row["nan"], row["posinf"], row["neginf"], max_abs).json()
    return result
