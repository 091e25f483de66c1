"""How a model shows itself, in a terminal and in a notebook."""

from collections import Counter
from collections.abc import Sequence

from onnx2jax.api.structure import Structure
from onnx2jax.ir import ValueSpec
from onnx2jax.kernels.native.library import library
from onnx2jax.support import markup
from onnx2jax.support.text import counted, first_few, in_bytes, shortened

_SPECS_SHOWN = 8  # a language model has two inputs and two outputs for each layer
_OPERATORS_SHOWN = 15
_LONGEST = 120  # exporters write whole formulas as the names of dimensions


def as_text(title: str, structure: Structure) -> str:
    def listed(specs: Sequence[ValueSpec]) -> str:
        shown, rest = specs[:_SPECS_SHOWN], specs[_SPECS_SHOWN:]
        items = [shortened(f"{spec.name!r}: {spec}", _LONGEST) for spec in shown]
        return ", ".join(items + [f"and {len(rest)} more"] * bool(rest))

    signature = structure.module.signature
    head = f"{title} ({listed(signature.required)}) -> ({listed(signature.outputs)})"
    remarks = (_patches(structure), "no native kernels" if library().absence else "")
    return f"<{', '.join(filter(None, (head, *remarks)))}>"


def as_html(title: str, structure: Structure) -> str:
    operators = Counter(node.file_nodes[0].operator for node in structure.file.graph.walk())
    facts = (
        counted(operators.total(), "node"),
        counted(sum(weight.size for weight in structure.module.params.values()), "parameter"),
        f"{in_bytes(structure.file.contents.nbytes)} of weights",
        counted(structure.runner.programs.info().currsize, "compiled program"),
    )
    values = [
        *_rows("input", structure.module.signature.required),
        *_rows("output", structure.file.outputs),
    ]
    counts = [(f"{count:,}", name) for name, count in operators.most_common(_OPERATORS_SHOWN)]
    if rest := operators.most_common()[_OPERATORS_SHOWN:]:
        counts.append((f"{sum(count for _, count in rest):,}", f"{len(rest)} more"))
    return markup.report(
        title,
        " · ".join(filter(None, (*facts, _patches(structure), library().remark))),
        markup.table(("", "name", "type"), values, numeric=0),
        markup.folded("Operators", markup.table(("nodes", "operator"), counts, numeric=1)),
    )


def _patches(structure: Structure) -> str:
    names = list(structure.runner.patches)
    return f"patched at {first_few(names)}" if names else ""


def _rows(role: str, specs: Sequence[ValueSpec]) -> list[tuple[str, str, str]]:
    rows = [(role, spec.name, str(spec)) for spec in specs[:_SPECS_SHOWN]]
    rest = specs[_SPECS_SHOWN:]
    return rows + [(role, f"and {len(rest)} more", "")] * bool(rest)
