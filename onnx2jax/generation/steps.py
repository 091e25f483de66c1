"""The two graphs that decoding runs, made by wrapping the model's own graph.

A cache has a fixed capacity, and each sequence fills its part from row 0. Both graphs take TOKENS,
LENGTHS (each sequence's length, with the new tokens) and the cache under the model's own names.
They give the logits of each sequence's last token, then the cache's new rows. The nodes that they
add are lowered in `lowerings.py`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import onnx2jax.generation.lowerings  # noqa: F401  (registers them)
from onnx2jax.generation import rewrites
from onnx2jax.generation.interface import Interface, refuse
from onnx2jax.ir import Graph, Module, Node
from onnx2jax.lowering.registry import make_node

TOKENS, LENGTHS = "<tokens>", "<lengths>"


def prompt_graph(interface: Interface, module: Module) -> Module:
    """For prompts that are padded on the right, where no token can see the padding."""
    graph = rewrites.taking_branch(module.graph, "use_cache_branch", False)
    graph, logits = rewrites.narrowing_logits(graph, module.constants, LENGTHS)
    before = [_node("PromptInputs", (TOKENS, LENGTHS), "<mask>", "<positions>")]
    before += _inputs(interface, cached=False)
    outputs = (logits, *(slot.present for slot in interface.slots))
    pasts = (slot.past.name for slot in interface.slots)
    return _wrapped(module, interface, (*before, *graph.nodes), tuple(pasts), outputs)


def token_graph(interface: Interface, module: Module) -> Module:
    """For one more token in each sequence."""
    graph = rewrites.taking_branch(module.graph, "use_cache_branch", True)
    if "position_ids" not in interface.inputs:
        graph = rewrites.with_positions(graph, module.constants, "<positions>")
    in_place = fills_in_place(interface, graph)
    caches = [cache_name(index) for index in range(len(interface.slots))]
    form = {"axis": interface.slots[0].axis, "in_place": in_place}
    before = [_node("TokenInputs", (LENGTHS, caches[0]), "<mask>", "<positions>", **form)]
    before += _inputs(interface, cached=True)
    after = []
    for cache, slot in zip(caches, interface.slots, strict=True):
        form = {"axis": slot.axis, "in_place": in_place}
        before.append(_node("PastRows", (cache, LENGTHS), slot.past.name, **form))
        after.append(_node("NewRow", (slot.present, LENGTHS), f"{cache} new", **form))
    outputs = ("logits", *(node.outputs[0] for node in after))
    return _wrapped(module, interface, (*before, *graph.nodes, *after), tuple(caches), outputs)


def cache_name(index: int) -> str:
    return f"<cache {index}>"


def fills_in_place(interface: Interface, graph: Graph) -> bool:
    """Whether the model writes each token after its sequence's last, not at the cache's end."""
    grouped = (node for node in graph.walk() if node.op_type == "GroupQueryAttention")
    written = {name for node in grouped for name in node.inputs[3:5]}
    kinds = {slot.past.name in written for slot in interface.slots}
    if len(kinds) > 1:
        refuse("GroupQueryAttention keeps only some of its cache")
    return kinds.pop()


def _inputs(interface: Interface, *, cached: bool) -> Iterator[Node]:
    sources = {"input_ids": TOKENS, "attention_mask": "<mask>", "position_ids": "<positions>"}
    for name, spec in interface.inputs.items():
        if name in sources:
            yield _node("AsDeclared", (sources[name],), name, dtype=spec.dtype)
        elif name == "use_cache_branch":
            yield _node("Flag", (), name, rank=len(spec.shape or ()), value=cached)


def _wrapped(
    module: Module,
    interface: Interface,
    nodes: tuple[Node, ...],
    caches: tuple[str, ...],
    outputs: tuple[str, ...],
) -> Module:
    hidden = (name for name in module.graph.inputs if name not in interface.inputs)
    inputs = (TOKENS, LENGTHS, *caches, *hidden)
    return replace(module, graph=Graph(inputs, nodes, outputs).pruned(), types={})


def _node(op_type: str, inputs: tuple[str, ...], *outputs: str, **attributes: Any) -> Node:
    return make_node(f"onnx2jax.{op_type}", inputs, outputs, attributes)
