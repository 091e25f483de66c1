"""The command line: one module for each command, imported only when that command runs."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from onnx2jax.cli import console, exits
from onnx2jax.cli.interrupts import interruptible


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    with console.attached():
        code = exits.guarded(lambda: _execute(arguments), as_json="--json" in arguments)
    if argv is None and code == exits.INTERRUPTED:
        # The exit may wait for a thread that compiles. A second Ctrl-C need not.
        signal.signal(signal.SIGINT, lambda *_: os._exit(code))
    return code


@interruptible()
def _execute(arguments: Sequence[str]) -> int:
    from onnx2jax.cli.parser import build_parser  # here, Ctrl-C is handled already

    args = build_parser().parse_args(arguments or ["--help"])
    # Libraries print too, as onnxruntime does when a provider fails.
    with console.Progress() as progress, redirect_stdout(sys.stderr if args.json else sys.stdout):
        command = importlib.import_module(f"onnx2jax.cli.{args.command}")
        report: console.Report = command.run(args, progress)
    console.show(report, as_json=args.json)
    return report.exit_code
