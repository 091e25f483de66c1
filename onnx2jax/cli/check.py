"""`onnx2jax check`."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict

from onnx2jax.cli import exits
from onnx2jax.cli.console import Progress, Report
from onnx2jax.cli.loading import load_with_inputs
from onnx2jax.reading.hub import local_path
from onnx2jax.support.text import printable, table
from onnx2jax.tools.comparison.agreement import Agreement, Tolerance
from onnx2jax.tools.comparison.checking import Verdict, check

_CAUSES = {
    "node": "It differs when it runs alone on onnxruntime's inputs, so the cause is in this node.",
    "accumulation": (
        "Every node agrees when it runs alone on onnxruntime's inputs. Small differences, such as "
        "rounding, grow past the tolerance here."
    ),
    "fusion": (
        "It agrees once inner values are exposed, so the cause is in how it is fused with the "
        "nodes before it."
    ),
}


def run(args: argparse.Namespace, progress: Progress) -> Report:
    exits.require("onnxruntime", "check")
    model, structure, feeds = load_with_inputs(args, progress)
    tolerance = Tolerance.for_model(structure.file, args.rtol, args.atol)
    verdict = check(model, local_path(args.model), feeds, tolerance, progress)
    rows = [_row(name, agreement) for name, agreement in verdict.outputs.items()]
    header = ("max error", "elements", "output", "result")
    text = "\n".join([table(header, rows, numeric=2), "", *map(printable, _conclusion(verdict))])
    data = {"match": verdict.match, **asdict(verdict)}
    return Report(data, text, 0 if verdict.match else exits.NEGATIVE)


def _row(name: str, found: Agreement) -> tuple[str, ...]:
    result = f"DIFFERS: {found.difference}" if found.difference else "agrees"
    nans = f" ({found.shared_nans} are NaN in both)" if found.shared_nans else ""
    return f"{found.max_error:.2g}", str(found.elements), name, result + nans


def _conclusion(verdict: Verdict) -> Iterator[str]:
    if drawn := verdict.random_values:
        names = ", ".join(map(repr, drawn))
        yield f"Random, so taken from onnxruntime and not checked: {names}."
    if verdict.match:
        yield "The outputs match onnxruntime's."
        return
    yield "The outputs differ from onnxruntime's."
    if found := verdict.divergence:
        yield f"The first node that diverges is {found.node!r} ({found.operator})."
        yield f"In its output {found.output!r}, {found.difference}."
        yield _CAUSES[found.cause]
    else:
        yield f"The first node that diverges was not found: {verdict.search_failure}"
