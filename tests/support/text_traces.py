"""Traces in the text form whose every word a test can choose."""

import json

NAME_FIELDS = ("name", "scope", "label", "file", "function", "code", "note", "input", "output")


def write_log_of_zero(path, *, line=7, step=3, history=(), batch=(1.5, 0), **words):
    """One op, the log of the batch. `words` replaces any of NAME_FIELDS."""
    words = {
        "name": "log",
        "scope": "head",
        "label": "",
        "file": "train.py",
        "function": "step",
        "code": "    loss = x.log()",
        "note": "a note",
        "input": "x",
        "output": "loss",
        **words,
    }
    vector = {"dtype": "float32", "shape": [len(batch)]}
    x, result = ({"value": value, "shape": [len(batch)]} for value in (0, 1))
    frame = {key: words[key] for key in ("file", "function", "code")}
    site = {key: words[key] for key in ("name", "scope", "label")}
    symptom = {"kind": "loss", "name": words["output"]}
    trace = {
        "summary": {"format": 1, "step": step, "symptom": symptom, "notes": [words["note"]]},
        "tensors": [{"dtype": "float32", "values": list(batch)}],
        "leaves": [{"dtype": "float32", "size": len(batch), "tensor": 0}],
        "inputs": [{"name": words["input"], "role": "batch", "view": x}],
        "outputs": [{"name": words["output"], "role": "loss", "view": result}],
        "frames": [{**frame, "line": line, "columns": [11, 18]}],
        "stacks": [[0]],
        "sites": [{**site, "phase": "forward", "stack": 0}],
        "bodies": [{"inputs": [vector], "nodes": [{"op": "log", "args": [0]}], "outputs": [1]}],
        "ops": [{"site": 0, "body": 0, "operands": [x], "results": [vector]}],
        "history": list(history),
    }
    path.write_text(json.dumps(trace))
    return path


def write_inconclusive(path):
    return write_log_of_zero(path, batch=(1.5, 2))


def write_with_text_everywhere(path, text):
    return write_log_of_zero(path, **dict.fromkeys(NAME_FIELDS, text))


def write_lookup(path, indexes, **attributes):
    """One gather from a table of three, with these attributes."""
    table, index = {"dtype": "float32", "shape": [3]}, {"dtype": "int32", "shape": [len(indexes)]}
    result = {"dtype": "float32", "shape": [len(indexes)]}
    views = [{"value": n, "shape": kind["shape"]} for n, kind in enumerate([table, index, result])]
    nodes = [{"op": "gather", "args": [0, 1], **attributes}]
    trace = {
        "summary": {"format": 1},
        "tensors": [
            {"dtype": "float32", "values": [1, 2, 3]},
            {"dtype": "int32", "values": indexes},
        ],
        "leaves": [
            {"dtype": "float32", "size": 3, "tensor": 0},
            {"dtype": "int32", "size": len(indexes), "tensor": 1},
        ],
        "inputs": [{"name": "ids", "role": "batch", "view": views[1]}],
        "outputs": [{"name": "loss", "role": "loss", "view": views[2]}],
        "sites": [{"name": "take", "phase": "forward"}],
        "bodies": [{"inputs": [table, index], "nodes": nodes, "outputs": [2]}],
        "ops": [{"site": 0, "body": 0, "operands": views[:2], "results": [result]}],
    }
    path.write_text(json.dumps(trace))
    return path
