"""Damaged models give a result or one of our errors. ONNX2JAX_FUZZ multiplies their number."""

import os

import pytest

from tests import models
from tests.cases import graphs
from tests.reading.mutations import try_mutant

SEEDS = range(16 * int(os.environ.get("ONNX2JAX_FUZZ", "1")))


@pytest.mark.parametrize(
    "build",
    [
        models.mlp,
        models.encoder,
        graphs.nested_if_captures_outer_values,
        graphs.function_attribute_references,
        graphs.sparse_initializer_flat_indices,
    ],
)
def test_mutants_run_or_are_refused(build, tmp_path):
    case = build()
    outcomes = {try_mutant(case, f"{build.__name__} {seed}", tmp_path) for seed in SEEDS}
    assert outcomes >= {"ran", "LoadError"}
