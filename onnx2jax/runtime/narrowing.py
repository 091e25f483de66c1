"""Noticing when 32-bit arithmetic, which a caller's transformation imposes, may change results."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx2jax import dtypes
from onnx2jax.graph.nodes import Graph, Node
from onnx2jax.runtime.survey import Finding

# Ids, masks and indices are moved, compared and added. Only these multiply.
_OVERFLOW_PRONE = {
    *("Mul", "Pow", "BitShift", "MatMul", "Gemm", "Einsum"),
    *("CumProd", "ReduceProd", "ReduceSumSquare", "ReduceL2"),
}


def narrowing_risk(
    graph: Graph, constants: Mapping[str, Any], findings: Mapping[str, Finding]
) -> str | None:
    """A warning about the first node at risk, if there is one."""
    masks = {name for name, value in constants.items() if _is_unit(value)}
    for node in graph.walk():
        if node.op_type == "Cast" and _dtype(node.inputs[0], findings) == np.bool_:
            masks.update(node.outputs)
        for name in node.outputs:
            found = findings.get(name)
            if found and not found.known and _at_risk(node, found.dtype, masks):
                return (
                    f"{node} computes in {found.dtype}, but in {dtypes.canonical(found.dtype)} "
                    "under a JAX transformation while x64 is off. For exact results, run the "
                    "transformation inside `with jax.enable_x64(True):`."
                )
    return None


def _at_risk(node: Node, dtype: dtypes.DType, masks: set[str]) -> bool:
    if dtype in (np.float64, np.complex128):
        return True
    if dtype not in (np.int64, np.uint64) or node.op_type not in _OVERFLOW_PRONE:
        return False
    return node.op_type != "Mul" or masks.isdisjoint(node.inputs)


def _dtype(name: str, findings: Mapping[str, Finding]) -> dtypes.DType | None:
    return findings[name].dtype if name in findings else None


def _is_unit(value: Any) -> bool:
    is_whole = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
    return is_whole and bool(np.isin(value, (-1, 0, 1)).all())
