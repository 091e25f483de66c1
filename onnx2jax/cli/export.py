"""`onnx2jax export`."""

import argparse

from onnx2jax.cli.console import Progress, Report
from onnx2jax.cli.loading import load_model
from onnx2jax.support import files
from onnx2jax.support.text import in_bytes


def run(args: argparse.Namespace, progress: Progress) -> Report:
    files.check_output(args.output, args.model)
    model = load_model(args, progress)
    progress("exporting")
    exported = model.export(dims=dict(args.dim), platforms=args.platform)
    data = exported.serialize()
    with files.replacing(args.output) as file:
        file.write(data)
    names = [*(spec.name for spec in model.inputs), "rng_key"]
    inputs = {name: aval.str_short() for name, aval in zip(names, exported.in_avals, strict=False)}
    report = {"file": args.output, "bytes": len(data), "platforms": exported.platforms}
    lines = [
        f"wrote {args.output!r}: {in_bytes(len(data))}, for {', '.join(exported.platforms)}",
        *(f"input {name!r}: {text}" for name, text in inputs.items()),
    ]
    return Report({**report, "inputs": inputs}, "\n".join(lines))
