"""The command line: a command's module is imported only when that command runs."""

import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from onnx2jax.cli import console, exits


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    with console.attached():
        code = exits.guarded(lambda: _execute(arguments), as_json="--json" in arguments)
    if argv is None and code == exits.INTERRUPTED:
        # The exit may wait for a thread that compiles. A second Ctrl-C need not.
        signal.signal(signal.SIGINT, lambda *_: os._exit(code))
    return code


@exits.interruptible()
def _execute(arguments: Sequence[str]) -> int:
    from onnx2jax.cli.parser import build_parser  # here, Ctrl-C is handled already

    args = build_parser().parse_args(arguments or ["--help"])
    # Libraries print too, as onnxruntime does when a provider fails.
    with console.Progress() as progress, redirect_stdout(sys.stderr if args.json else sys.stdout):
        report: console.Report = pkgutil.resolve_name(args.function)(args, progress)
    console.show(report, as_json=args.json)
    return report.exit_code
