import gzip
import io
import pickle
import re
import struct
import zipfile

import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.kit import f32, i64, make, rand
from tests.models import mlp
from tests.reading.files import POINTER, assert_runs, mock_hub, refusal

GOOD = mlp().model.SerializeToString()
HEADER = b'{"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}'


def zipped(name, content=b""):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(name, content)
    return stream.getvalue()


KINDS = {
    "lfs": (POINTER, "is a Git LFS pointer.*git lfs pull"),
    "html": (b"\n<!DOCTYPE html>\n<html></html>", "is an HTML page.*Download the raw file"),
    "xml": (b'<?xml version="1.0"?><Error/>', "is an XML document.*Download the ONNX file"),
    "not-found": (b"404: Not Found", "is text, but not an ONNX model.*'404: Not Found'. Download"),
    "other-json": (b'{"error": "gone"}', 'is not valid ONNX JSON.*no field named "error"'),
    "empty": (b"", "is empty. Download, copy or export it again"),
    "truncated": (GOOD[:200], "starts as an ONNX model, but is cut short.*200 bytes. Download"),
    "no-opset": (GOOD[:-6], "names no opset, so it may be cut short. Download"),
    "zeros": (bytes(999), "is not an ONNX model.*download or export the model again"),
    "weights": (rand(99).tobytes(), "is not an ONNX model. If it holds a model's external data"),
    "torch": (zipped("model/data.pkl"), "is a PyTorch checkpoint.*torch.onnx.export"),
    "old-torch": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "is a PyTorch checkpoint"),
    "zip": (zipped("model.onnx", GOOD), "is a zip archive. Unpack it"),
    "gzip": (gzip.compress(GOOD), "is a compressed file.*Unpack it"),
    "pickle": (pickle.dumps({"a": 1}), "is a Python pickle, which onnx2jax never opens. Export"),
    "safetensors": (
        struct.pack("<Q", len(HEADER)) + HEADER + bytes(4),
        "is a safetensors file, which holds weights but no graph. Export",
    ),
    "tflite": (b"\x1c\0\0\0TFL3" + bytes(20), "is a TensorFlow Lite model.*tf2onnx"),
    "keras": (b"\x89HDF\r\n\x1a\n" + bytes(20), "is an HDF5 file.*tf2onnx"),
    "gguf": (b"GGUF\3\0\0\0", "is a GGUF file"),
    "numpy": (b"\x93NUMPY\1\0", "is a NumPy array"),
}


@pytest.mark.parametrize(("data", "cause"), KINDS.values(), ids=KINDS)
def test_bad_file_gets_its_name_its_cause_and_the_way_out(data, cause, tmp_path, monkeypatch):
    path, url = tmp_path / "model.onnx", "hf://org/repo/model.onnx"
    path.write_bytes(data)
    mock_hub(monkeypatch, tmp_path)
    with path.open("rb") as file:
        named = [(path, repr(str(path))), (file, repr(str(path))), (url, repr(url))]
        for source, name in (
            *named,
            (data, "the given data"),
            (io.BytesIO(data), "the file object"),
        ):
            assert re.match(f"{re.escape(name)} {cause}", refusal(source))


def test_every_truncation_is_refused():
    for length in range(1, len(GOOD)):
        assert "cut short" in refusal(GOOD[:length])


def test_ort_format_is_named(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    ort.InferenceSession(GOOD, options, ["CPUExecutionProvider"])
    message = refusal(tmp_path / "model.ort")
    assert re.search(
        r"model.ort' is in onnxruntime's own .ort format.*Load the .onnx file", message
    )


def test_model_that_starts_like_an_ort_file_loads():
    case = mlp()
    case.model.producer_name = "ORTModule"
    assert case.model.SerializeToString()[4:8] == b"ORTM"
    assert_runs(case.model.SerializeToString())


def test_pickle_is_never_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    for data in (pickle.dumps(Touches()), pickle.dumps(Touches(), 0)):
        refusal(data)
        refusal(zipped("model/data.pkl", data))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("start", "cause"),
    [(b"", "has 3,000,000,000 bytes, and no ONNX file is over 2 GB"), (b"GGUF", "is a GGUF file")],
)
def test_file_over_2_gb_is_judged_by_its_start(start, cause, tmp_path):
    with (tmp_path / "model.onnx").open("wb") as file:
        file.write(start)
        file.truncate(3 * 10**9)  # a hole, which takes no room
    assert cause in refusal(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").unlink()


def test_folder_suggests_a_model_in_it(tmp_path):
    assert refusal(tmp_path).startswith(f"{str(tmp_path)!r} is a folder. It has no .onnx file")
    (tmp_path / "onnx").mkdir()
    (tmp_path / "a.onnx").mkdir()
    (tmp_path / "b.onnx").symlink_to("absent")
    assert "It has no .onnx file" in refusal(tmp_path)
    (tmp_path / "c.onnx").touch()
    assert "Every .onnx file in it is empty" in refusal(tmp_path)
    (tmp_path / "onnx" / "model.ONNX").write_bytes(GOOD)
    assert f"such as {str(tmp_path / 'onnx' / 'model.ONNX')!r}" in refusal(tmp_path)


def test_unreadable_sources_say_what_to_pass(tmp_path):
    assert "absent.onnx': No such file or directory. Pass" in refusal(tmp_path / "absent.onnx")
    assert "is a web address. Download the file first" in refusal("https://example.com/a.onnx")
    assert "null" in refusal("a\0b")
    assert "cannot load a model from a dict. Pass a path" in refusal({})
    assert "the ModelProto holds no ONNX graph" in refusal(onnx.ModelProto())
    assert "open in text mode. Open it with mode 'rb'" in refusal(io.StringIO("text"))
    stream = io.BytesIO(GOOD)
    stream.read()
    assert "already at its end. Rewind it" in refusal(stream)
    stream.close()
    assert "cannot read the file object: I/O operation on closed file" in refusal(stream)


def graph(body, functions=""):
    model = make(18, "", {"x": rand(2)}, outputs="float[2] y").model
    given = onnx.parser.parse_model(f"<ir_version: 9> g () => () {{ {body} }} {functions}")
    model.graph.node.extend(given.graph.node)
    model.functions.extend(given.functions)
    return model


def with_tensor(data_type=TensorProto.FLOAT, **fields):
    model = graph("y = Add(x, w)")
    model.graph.initializer.add(name="w", data_type=data_type, **fields)
    return model


def with_sparse(values, indices):
    model = graph("y = Add(x, w)")
    parts = numpy_helper.from_array(f32(values), "w"), numpy_helper.from_array(i64(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    return model


def with_attribute(**fields):
    model = graph("y = Softmax(x)")
    model.graph.node[0].attribute.add(name="axis", **fields)
    return model


BRANCH = "If(x) <then_branch = t () => (p) {{ p = Neg({}) }}, else_branch = e () => (x) {{}}>"
FUNCTION = '<domain: "local", opset_import: ["" : 18]> {} (p) => (q) {{ q = {}(p) }}'
GRAPHS = {
    "cycle": (
        graph("a = Add(x, b)\n b = Neg(a)\n y = Abs(b)"),
        "has a cycle, in which 'a' depends on itself through the nodes 'a', 'b'",
    ),
    "cycle-through-a-subgraph": (graph(f"y = {BRANCH.format('y')}"), "'y' depends on itself"),
    "undefined": (
        graph("y = Add(x, ghost)"),
        "node 'y' (Add, opset 18) needs the value 'ghost', which no node, input or initializer",
    ),
    "undefined-in-a-subgraph": (graph(f"y = {BRANCH.format('ghost')}"), "the value 'ghost'"),
    "undefined-output": (graph("z = Neg(x)"), "a graph's output needs the value 'y'"),
    "defined-twice": (graph("y = Neg(x)\n y = Abs(x)"), "'y' is defined twice"),
    "recursion": (
        graph("y = local.F(x)", FUNCTION.format("F", "local.G") + FUNCTION.format("G", "local.F")),
        "calls itself",
    ),
    "wrong-call": (
        graph("y = local.F(x, x)", FUNCTION.format("F", "Neg")),
        "has 2 inputs and 1 outputs, but its function has 1 and 1",
    ),
    "attribute-type": (
        graph('y = Softmax<axis="last">(x)'),
        "the attribute 'axis' of node 'y' (Softmax, opset 18) must be of type INT, but is a str",
    ),
    "attribute-in-another-field": (
        with_attribute(type=onnx.AttributeProto.INT, f=1),
        "the attribute 'axis' has no value of its type",
    ),
    "too-few-bytes": (
        with_tensor(dims=[2], raw_data=bytes(7)),
        "damaged tensor, 'w': float32[2] takes 8 bytes, but it has 7",
    ),
    "too-many-bytes": (
        with_tensor(TensorProto.INT4, dims=[3], raw_data=bytes(3)),
        "int4[3] takes 2 bytes, but it has 3",
    ),
    "too-few-values": (with_tensor(dims=[2], float_data=[1]), "takes 2 values, but it has 1"),
    "huge-shape": (with_tensor(dims=[2**40], raw_data=bytes(8)), "bytes, but it has 8"),
    "negative-size": (with_tensor(dims=[-1], float_data=[1]), "its shape cannot be [-1]"),
    "unknown-type": (with_tensor(99), "'w': 99 is not an ONNX element type"),
    "sparse-index": (with_sparse([1], [-1]), "'w': it has an index outside its shape, [2]"),
    "sparse-count": (with_sparse([1], [0, 1]), "'w': it has (1,) values for (2,) indices"),
}


@pytest.mark.parametrize(("model", "cause"), GRAPHS.values(), ids=GRAPHS)
def test_invalid_graph_gets_its_cause(model, cause, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(model.SerializeToString())
    for source, name in ((path, repr(str(path))), (model, "the ModelProto")):
        message = refusal(source)
        assert message.startswith(name)
        assert cause in message
        assert "xport the model again" in message
