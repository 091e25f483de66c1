"""The tests that are skipped on the oldest supported versions."""

from contextlib import contextmanager

import hypothesis
import jax
import onnx
import onnxruntime
import pytest
from packaging.version import Version

#: From these versions on, nothing is skipped.
COMPLETE = {jax: "0.11.2", onnx: "1.24", onnxruntime: "1.32"}

#: Parts of the ids of the tests that need more than an older release has, or that it gets wrong.
BEYOND = {
    jax: ["test_a_donated_cache_is_written_in_place_and_never_copied[1-"],  # its XLA copies it
    onnx: [
        "float6_",
        "test_floats_without_infinity_always_saturate",  # float6 too
        "ops/nn/test_attention.py::test_attention",  # its reference has no windows
        "test_function_bodies.py::test_omitted_input",  # it does not define the operator
        "test_support_table_matches_the_registry",
    ],
    onnxruntime: [
        "test_group_query_attention_options[window]",
        "test_skip_normalizations",  # it gives no mean
        "test_stft_of_a_complex_signal",
        "test_binary_tree_classifier_with_one_score[True-LOGISTIC",  # it skips the logistic
        "[reverse-sequence]",  # it leaves a sequence of length 0 unwritten
        "test_tfidf_vectorizer",
        "[sliding]",  # it has no sliding_window_cache
        "test_external_files_in_memory",
        "test_added_providers_warn",
    ],
}


def is_old(package):
    return Version(package.__version__) < Version(COMPLETE[package])


def skip_what_is_beyond(item):
    for package in filter(is_old, BEYOND):
        if any(part in item.nodeid for part in BEYOND[package]):
            pytest.skip(f"it needs {package.__name__} {COMPLETE[package]}")


@contextmanager
def asking(oracle):
    """An old oracle that fails has no answer to compare ours with."""
    try:
        yield
    except Exception as error:
        if not is_old(oracle):
            raise
        if hypothesis.currently_in_test_context():
            hypothesis.reject()  # the other examples still count
        pytest.skip(f"{oracle.__name__} {oracle.__version__} cannot run the model: {error}")
