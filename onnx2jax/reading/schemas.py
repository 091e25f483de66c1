"""Checking a node's form against ONNX's definition of its operator."""

from functools import lru_cache
from typing import Any

import numpy as np
import onnx

from onnx2jax.ir import Graph, Node

# People who write ONNX text by hand give whole numbers for floats.
_TYPES: dict[str, Any] = {
    "INT": int,
    "FLOAT": float | int,
    "STRING": str | bytes,
    "TENSOR": np.ndarray,
    "GRAPH": Graph,
}


def check_against_schema(node: Node) -> None:
    """Passes and lowerings rely on this. What an operator does not have, they report themselves."""
    fewest_outputs, kinds = _form(node.domain, node.op_type, node.opset)
    if len(node.outputs) < fewest_outputs:
        raise ValueError(f"{node} has {len(node.outputs)} outputs, not {fewest_outputs}")
    for name, value in node.attributes.items():
        if (kind := kinds.get(name)) and not _is_of_kind(value, kind):
            found = type(value).__name__
            raise ValueError(
                f"the attribute {name!r} of {node} must be of type {kind}, but is a {found}"
            )


def _is_of_kind(value: Any, kind: str) -> bool:
    if not kind.endswith("S"):
        return isinstance(value, _TYPES.get(kind, object))
    return isinstance(value, tuple) and all(_is_of_kind(item, kind[:-1]) for item in value[:1])


@lru_cache(1024)
def _form(domain: str, op_type: str, opset: int) -> tuple[int, dict[str, str]]:
    opset = min(max(opset, 0), 1 << 30)  # the look-up takes 32 bits
    if not onnx.defs.has(op_type, opset, domain):
        return 0, {}
    schema: Any = onnx.defs.get_schema(op_type, opset, domain)
    kinds = {name: attribute.type.name for name, attribute in schema.attributes.items()}
    return schema.min_output, kinds
