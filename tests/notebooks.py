"""Runs notebooks in a real kernel. `python -m tests.notebooks [FILE...]` stores their outputs."""

import os
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",  # it advises every user without a token to get one
}


def executed(path):
    """The notebook with new outputs. It runs in an empty folder, where it may write files."""
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True)
    with tempfile.TemporaryDirectory() as folder:
        client.execute(cwd=folder, env=os.environ | ENVIRONMENT)
    notebook.metadata.language_info = {"name": "python"}
    return notebook


if __name__ == "__main__":
    import nbformat

    for path in sys.argv[1:] or NOTEBOOKS:
        nbformat.write(executed(path), path)
