import numpy as np
import pytest
from onnx import TensorProto as T

import onnx2jax
from onnx2jax.kernels.gguf import FORMATS
from tests.kit import check, expected, i64, load, node, randint

REFERENCE = {"oracle": "reference", "atol": 0, "rtol": 0}


@pytest.mark.parametrize(
    ("attributes", "word"),
    [
        ({"bits": 8}, T.UINT8),
        ({"bits": 3, "axis": 0}, T.UINT8),
        ({"bits": 6}, T.UINT32),
        ({"radix": 3, "group_size": 5}, T.UINT8),
        ({"radix": 256, "group_size": 2}, T.UINT32),
        ({"radix": 7, "group_size": 22, "axis": 0}, T.UINT32),
    ],
)
def test_pack_and_unpack(attributes, word):
    radix = attributes.get("radix") or 2 ** attributes["bits"]
    x = (randint(23, 23, dtype="uint16") % radix).astype(np.uint8)
    packing = node("Pack", {"x": x}, opset=29, output_type=word, case=REFERENCE, **attributes)
    check(packing)
    feeds, count = {"x": expected(packing)[0]}, {"count": i64(23)}
    check(node("Unpack", feeds, count, opset=29, case={"oracle": [x]}, **attributes))


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_formats(name):
    layout = FORMATS[name]
    blocks = randint(3, layout.size, dtype="uint8")
    # Keep the exponents of scales away from denormals, which XLA flushes, and from NaN.
    if name in ("mxfp4", "nvfp4", "q8_k"):
        blocks[:, :4] = blocks[:, :4] % 100 + 20
    attributes = {"format": f"gguf:{name}", "shape": [3, layout.elements]}
    check(node("DequantizePacked", {"x": blocks.ravel()}, opset=29, case=REFERENCE, **attributes))


def test_formats_with_large_codebooks_are_refused():
    feeds = {"x": randint(66, dtype="uint8")}
    case = node("DequantizePacked", feeds, opset=29, format="gguf:iq2_xxs", shape=[256])
    with pytest.raises(onnx2jax.OperatorError, match=r"iq2_xxs.*q4_k"):
        load(case)(feeds)
