"""Export XLM-RoBERTa large, 2.2 GB, to the given path. Runs in the zoo's export environment."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.zoo.exports import pretrained, torch_export

with tempfile.TemporaryDirectory(dir=Path(sys.argv[1]).parent) as downloads:
    torch_export(
        Path(sys.argv[1]),
        pretrained("AutoModel", "FacebookAI/xlm-roberta-large", cache_dir=downloads),
        {"input_ids": np.arange(5, 29).reshape(2, 12)},
        {"input_ids": {0: "batch", 1: "sequence"}},
        ["last_hidden_state"],
        opset=18,
        dynamo=True,
    )
