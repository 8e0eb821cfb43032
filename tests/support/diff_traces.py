"""Pairs of text traces for `nanhunt diff`, with what a framework would have recorded."""

import json

import numpy as np


def write_step(
    path, x=(1, 2, 3), weight=(0.5, 0.25, 2), *, shift=0.0, error=0.0, opaque=False, **summary
):
    """The loss `exp(x * weight + shift)`, on lines 1 to 3. The last op errs by that share."""
    x, weight = (np.array(each, np.float32) for each in (x, weight))
    results = [x * weight, x * weight + np.float32(shift)]
    results.append(np.exp(results[1]) * np.float32(1 + error))
    vector = {"dtype": "float32", "shape": [x.size]}
    views = [{"value": value, "shape": [x.size]} for value in range(5)]
    constant = {"op": "constant", "dtype": "float32", "value": shift}
    bodies = [
        {"inputs": [vector] * 2, "nodes": [{"op": "mul", "args": [0, 1]}], "outputs": [2]},
        {"inputs": [vector], "nodes": [constant, {"op": "add", "args": [0, 1]}], "outputs": [2]},
        {"inputs": [vector], "nodes": [{"op": "exp", "args": [0]}], "outputs": [1]},
    ]
    names = ["mul", "add", "exp"]
    trace = {
        "summary": {"format": 1, **summary},
        "tensors": [{"dtype": "float32", "values": each.tolist()} for each in (x, weight)],
        "leaves": [{"dtype": "float32", "size": x.size, "tensor": n} for n in range(2)],
        "inputs": [
            {"name": "x", "role": "batch", "view": views[0]},
            {"name": "weight", "role": "parameter", "view": views[1]},
        ],
        "outputs": [{"name": "loss", "role": "loss", "view": views[4]}],
        "frames": [
            {"file": "train.py", "line": line, "code": f"y = {name}(y)"}
            for line, name in enumerate(names, start=1)
        ],
        "stacks": [[0], [1], [2]],
        "sites": [{"name": name, "phase": "forward", "stack": n} for n, name in enumerate(names)],
        "bodies": bodies,
        "ops": [
            {
                "site": n,
                "body": n,
                "operands": [views[n + 1]] if n else views[:2],
                "results": [{**vector, "recorded": counts_of(result)}],
            }
            for n, result in enumerate(results)
        ],
    }
    if opaque:
        trace["sites"][2] |= {"name": "custom_exp", "kind": "opaque"}
        del trace["ops"][2]["body"]
        trace["tensors"].append({"dtype": "float32", "values": results[2].tolist()})
        trace["stored"] = [{"value": 4, "tensor": 2}]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(trace))
    return path


def counts_of(result):
    return {"nan": 0, "posinf": 0, "neginf": 0, "max_abs": float(np.abs(result).max())}
