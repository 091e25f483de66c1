"""Large initializers skip protobuf's parser, so they must come out as it would give them."""

import tracemalloc

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

import onnx2jax
from onnx2jax.reading.wire import without_weights
from tests.kit import load, make, rand

WEIGHTS = {"small": rand(3), "a": rand(130, 131), "odd": rand(1), "b": rand(131, 140)}
CASE = make(
    17,
    "p = MatMul(x, a)\n q = MatMul(p, b)\n y = Mul(q, odd)",
    {"x": rand(2, 130)},
    WEIGHTS,
    atol=1e-4,
)
DATA = CASE.model.SerializeToString()


def rejoined(data):
    rest, cut = without_weights(memoryview(data))
    model = onnx.ModelProto.FromString(rest)
    for index, raw in cut.items():
        model.graph.initializer[index].raw_data = bytes(raw)
    return model


def test_only_the_large_initializers_are_cut():
    assert without_weights(memoryview(DATA))[1].keys() == {1, 3}
    assert rejoined(DATA) == CASE.model


def test_bytes_with_nothing_to_cut_are_not_copied():
    listed = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, [250_000], [0.0] * 250_000)
    data = onnx.ModelProto(graph=onnx.GraphProto(initializer=[listed])).SerializeToString()
    tracemalloc.start()
    try:
        rest, cut = without_weights(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (rest is data, cut) == (True, {})
    assert peak < len(data) / 2


def test_a_file_gives_its_weights_and_its_results(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(DATA)
    model = onnx2jax.load(path)
    path.write_bytes(bytes(len(DATA)))  # the model must not depend on the file any more
    np.testing.assert_array_equal(model.params["b"], WEIGHTS["b"])
    np.testing.assert_array_equal(model(CASE.feeds)["y"], load(CASE)(CASE.feeds)["y"])


def test_a_graph_in_two_parts_is_merged():
    more = onnx.GraphProto(initializer=[numpy_helper.from_array(rand(200, 200), "more")])
    data = DATA + onnx.ModelProto(graph=more).SerializeToString()
    assert rejoined(data) == onnx.ModelProto.FromString(data)


def test_a_large_tensor_of_the_wrong_size_is_refused():
    model = onnx.ModelProto.FromString(DATA)
    model.graph.initializer[1].dims[0] += 1
    with pytest.raises(onnx2jax.LoadError, match="takes 68,644 bytes, but it has 68,120"):
        onnx2jax.load(model.SerializeToString())


@given(st.integers(0, 200) | st.integers(-120, -1), st.integers(0, 255))
def test_a_damaged_file_reads_as_protobuf_reads_it(place, byte):
    data = bytearray(DATA)
    data[place] = byte

    def outcome(parse):
        try:
            return parse(bytes(data))
        except DecodeError:
            return None

    assert outcome(rejoined) == outcome(onnx.ModelProto.FromString)
