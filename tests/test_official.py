"""ONNX's own node tests, through `onnx2jax.backend`. Run them with `pytest -m official`."""

import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from onnx2jax import backend

pytestmark = pytest.mark.official

CAUSES = {
    "it expects the random numbers of NumPy's generator": [
        *(
            f"bernoulli{kind}{form}"
            for kind in ("", "_double", "_seed")
            for form in ("", "_expanded")
        ),
        *(f"training_dropout{kind}" for kind in ("", "_mask", "_default", "_default_mask")),
    ],
    "the expansion takes the log of a sum that has rounded to 1, but more is expected": [
        f"logsoftmax_small_log_probability_float{bits}_axis_{axis}_expanded{version}"
        for bits in (32, 64)
        for axis in (0, 1, -1)
        for version in ("", "_ver18")
    ],
    "it expects rounding noise of 2e-7 where the result is 0": [
        "dft_inverse",
        "dft_inverse_opset19",
    ],
    "2 of 192 values are two float16 steps away": ["attention_4d_causal_fp16_expanded"],
    "it counts the overhang of ceil_mode as padding, which onnxruntime does not": [
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    ],
}
EXPECTED_FAILURES = {f"test_{name}": cause for cause, names in CAUSES.items() for name in names}


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):  # they overflow on purpose
        return {case.name: case for case in collect_testcases(None)}


def pytest_generate_tests(metafunc):
    if "name" not in metafunc.fixturenames:
        return
    # Building the cases is slow, and the default run would only deselect them.
    names = () if "not official" in metafunc.config.option.markexpr else cases()
    marks = {name: pytest.mark.xfail(reason=cause) for name, cause in EXPECTED_FAILURES.items()}
    metafunc.parametrize("name", [pytest.param(n, marks=marks.get(n, ())) for n in names])


def test_node(name):
    case = cases()[name]
    prepared = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        assert_same(list(prepared.run(plain(list(inputs)))), plain(list(outputs)), case)


def test_every_expected_failure_exists():
    assert not EXPECTED_FAILURES.keys() - cases().keys()


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None or isinstance(value, dict) else np.asarray(value)


def assert_same(got, want, case):
    if isinstance(want, list):
        assert isinstance(got, list)
        for pair in zip(got, want, strict=True):
            assert_same(*pair, case)
    elif want is None:
        assert got is None
    else:
        assert got.shape == want.shape
        assert got.dtype == (object if want.dtype.kind == "U" else want.dtype)
        Runner.assert_similar_outputs([want], [got], case.rtol, case.atol)
