"""No module imports another's private name. Ruff's SLF rule covers attributes."""

import ast
import re
from pathlib import Path

import onnx2jax


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_no_module_imports_a_private_name():
    files = Path(onnx2jax.__file__).parent.rglob("*.py")
    names = [(file.name, name) for file in files for name in imported(file.read_text("utf-8"))]
    assert ("model.py", "onnx2jax.api.structure.Structure") in names
    assert [(file, name) for file, name in names if re.search(r"\._(?!_\w+__\b)", name)] == []
