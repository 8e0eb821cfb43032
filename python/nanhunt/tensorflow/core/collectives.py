"""Finds the collectives whose members all lie in one graph, as under `MirroredStrategy`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

_COLLECTIVES = ("Collective", "Nccl", "Horovod")


def local_collectives(nodes: Iterable[Any]) -> list[list[Any]] | None:
    """Groups the nodes of each all-reduce or all-gather among the graph's own replicas.

    None if the graph has another kind of collective, or one that reaches another process.
    """
    by_name = {node.name: node for node in nodes}
    by_device = defaultdict(list)
    for node in by_name.values():
        if node.op.startswith(_COLLECTIVES):
            by_device[node.device].append(node)
    if len(set(map(len, by_device.values()))) > 1:
        return None
    # All replicas make their collectives in the same order.
    groups = [list(group) for group in zip(*by_device.values(), strict=True)]
    sizes = (_group_size(node, by_name) for group in groups for node in group)
    return groups if all(size == len(by_device) for size in sizes) else None


def _group_size(node: Any, by_name: dict[str, Any]) -> int | None:
    attrs = node.attr
    if node.op == "NcclAllReduce":
        return attrs["num_devices"].i if attrs["reduction"].s == b"sum" else None
    is_sum = node.op == "CollectiveReduceV2" and attrs["merge_op"].s == b"Add"
    if not ((is_sum and attrs["final_op"].s == b"Id") or node.op == "CollectiveGatherV2"):
        return None
    size = by_name.get(node.input[1].partition(":")[0])
    return int(tf.make_ndarray(size.attr["value"].tensor)) if size and size.op == "Const" else None
