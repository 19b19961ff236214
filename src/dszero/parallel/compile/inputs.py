"""Handles views and in-place edits of weights in a stage-3 graph, which receives only empty tensors for them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node


def copy_returned_views(graph: GraphModule, inputs: list[Any]) -> None:
    """Clones outputs that are views of a weight. torch would rebuild them after the call, from the empty tensor."""
    weights = _weights_by_storage(graph, inputs)
    output = graph.graph.output_node()
    for node in [node for node in output.all_input_nodes if _storage_of(node) in weights]:
        with graph.graph.inserting_before(output):
            copy = graph.graph.call_function(torch.clone, (node,))
        copy.meta.update(node.meta)
        output.replace_input_with(node, copy)
    graph.recompile()


def edited_weights(graph: GraphModule, inputs: list[Any]) -> list[Tensor]:
    weights = _weights_by_storage(graph, inputs)
    edited = [_storage_of(node.args[0]) for node in graph.graph.nodes if node.args and _is_in_place(node)]
    return [weights[storage] for storage in edited if storage in weights]


def _is_in_place(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    is_operator = name in ("iadd", "isub", "imul", "itruediv", "setitem")
    return node.op.startswith("call_") and (is_operator or (name.endswith("_") and not name.endswith("__")))


def _weights_by_storage(graph: GraphModule, inputs: list[Any]) -> dict[int | None, Tensor]:
    pairs = zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return {_storage_of(node): each for node, each in pairs if isinstance(each, nn.Parameter)}


def _storage_of(node: Any) -> int | None:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value.untyped_storage()._cdata if isinstance(value, Tensor) and value.layout == torch.strided else None
