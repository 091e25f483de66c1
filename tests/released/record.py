"""Writes this folder's fixtures with a released onnx2jax. It uses only the public API.

    PYTHONPATH=<a checkout of 5d84e5d> python tests/released/record.py 1
    PYTHONPATH=<a checkout of 85ca60b> python tests/released/record.py 2
    PYTHONPATH=<a checkout of 85ca60b> python tests/released/record.py sessions

A number is the release's pickle format.
Use the oldest jax and NumPy that are supported. The fixtures stand for files that users have, so
never record them again to make a test pass.
"""

import inspect
import lzma
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import onnx
from onnx import numpy_helper

import onnx2jax

FOLDER = Path(__file__).parent
TEXT = """
<ir_version: 8, opset_import: ["" : 17], producer_name: "fixtures", metadata_props: ["key": "v"]>
tiny (float[batch, 2, 4] x, float gain) => (float[batch, 32] y, int64[3, found] where)
<float gain = {2.0}>
{
    c = Conv<pads=[1, 1]>(x, kernel)
    shift = Constant<value = float[2] {0.5, -0.25}>()
    n = BatchNormalization(c, scale, shift, mean, variance)
    r = Relu(n)
    f = Flatten(r)
    w = DequantizeLinear(levels, step)
    q = MatMul(f, w)
    h = MatMul(q, dense)
    y = Mul(h, gain)
    where = NonZero(r)
}"""
OPTIONS = {
    "outputs": ["r", "y"],
    "conv": "im2col",
    "precision": "bfloat16",
    "compact_weights": True,
    "bounds": {"where": 20},
    "buckets": {"batch": [4]},
    "donate": ["x"],
    "cache_size": 3,
    "limits": {"subgraph_depth": 5},
}
OPTIONS_OF_FORMAT_2 = {
    "inputs": ["r"],
    "trainable": ["dense"],
    "checkpoint": True,
    "kernels": "xla",
    "shapes": "exact",
}


def pattern(*shape):
    """Values with few digits, which compress well."""
    return (np.arange(np.prod(shape)) * 5 % 13 / 8 - 0.75).astype("float32").reshape(shape)


def tiny():
    model = onnx.parser.parse_model(TEXT)
    weights = {"kernel": pattern(2, 2, 3), "scale": pattern(2), "dense": pattern(8, 32)}
    weights |= {"mean": pattern(2), "variance": pattern(2) + 2, "step": np.float32(0.125)}
    weights["levels"] = (pattern(8, 8) * 8).astype("int8")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def tuned(model):
    return jax.tree.map(lambda x: x * 2 + 1, model)


def stored_models(options):
    """The ways in which a model gets into a pickle, by name."""
    model = onnx2jax.load(tiny())
    yield "model", model
    yield "tuned", tuned(model)
    yield "partly tuned", model.with_params({"scale": np.float32([3, 4])})
    yield "method", tuned(model).with_params
    for option, value in options.items():
        outputs = {"outputs": ["y"]} if option == "buckets" else {}
        yield option, onnx2jax.load(tiny(), **{option: value}, **outputs)
    yield "tree structure", jax.tree.structure(model)


def observed(x):
    """What a user can see of an object, as plain values and NumPy arrays."""
    if isinstance(x, jax.tree_util.PyTreeDef):
        return observed(x.unflatten(jax.tree.leaves(tuned(onnx2jax.load(tiny())))))
    if inspect.ismethod(x):
        return observed(x({}))
    outputs = x(given := jax.numpy.asarray(pattern(2, 2, 4)))
    return {
        "outputs": [(name, np.asarray(y)) for name, y in outputs.items()],
        "params": [(name, np.asarray(y)) for name, y in x.params.items()],
        "specs": repr((x.inputs, x.outputs)),
        "cache size": x.cache_info().maxsize,
        "donates": given.is_deleted(),
    }


def stored_sessions():
    import onnxruntime

    data, options = tiny().SerializeToString(), {"outputs": ["y"], "shapes": "exact"}
    with onnx2jax.patch_onnxruntime(**options):
        patched = onnxruntime.InferenceSession(data)
    used = onnx2jax.InferenceSession(data, providers=["CPUExecutionProvider"], **options)
    observed_session(used)
    return {"unused": onnx2jax.InferenceSession(data, **options), "used": used, "patched": patched}


def observed_session(session):
    [given] = session.get_inputs()
    return {
        "outputs": session.run(None, {given.name: pattern(2, 2, 4)}),
        "specs": repr((session._inputs_meta, session.get_outputs(), session.get_modelmeta())),
        "providers": session.get_providers()[-1],
    }


if __name__ == "__main__" and sys.argv[1:] == ["sessions"]:
    pickles = {k: (pickle.dumps(x), observed_session(x)) for k, x in stored_sessions().items()}
    (FOLDER / "sessions.xz").write_bytes(lzma.compress(pickle.dumps(pickles)))
elif __name__ == "__main__":
    [version] = sys.argv[1:]
    options = OPTIONS if version == "1" else OPTIONS | OPTIONS_OF_FORMAT_2
    pickles = {name: (pickle.dumps(x), observed(x)) for name, x in stored_models(options)}
    (FOLDER / f"format-{version}.xz").write_bytes(lzma.compress(pickle.dumps(pickles)))
    if version == "1":
        tuned(onnx2jax.load(tiny())).save(FOLDER / "inline.onnx")
        tuned(onnx2jax.load(tiny())).save(FOLDER / "external.onnx", external_data=True)
