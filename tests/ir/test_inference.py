"""What follows from the inputs' types. `kit.check` holds every test's types against tracing."""

import pytest

from onnx2jax.api.model import structure_of
from tests.kit import bools, i64, load, make, rand

CONSTANTS = {
    "w": rand(4, 5),
    "i0": i64([0]),
    "i2": i64([2]),
    "heads": i64([2, 2]),
    "go": bools(True),
}
LOOP = """y = Loop(n, go, x) <body = b (int64 i, bool c, float[] s) => (bool c2, float[] s2) {{
    c2 = Identity(c); s2 = {} }}>"""
BRANCHES = """y = If(flag) <then_branch = t () => (float[] p) {{ p = Neg(x) }},
    else_branch = e () => (float[] q) {{ q = {} }}>"""


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("y = MatMul(x, w)", "float32[?, 3, 5]"),
        ("y = Less(x, x)", "bool[?, 3, 4]"),
        ("t = Transpose(x); y = Cast<to=10>(t)", "float16[4, 3, ?]"),
        ("y = Concat<axis=-1>(x, x)", "float32[?, 3, 8]"),
        ("u = Unsqueeze(x, i0); y = ReduceMax<axes=[-1], keepdims=0>(u)", "float32[1, ?, 3]"),
        (
            "s = Shape(x); f = Slice(s, i0, i2); t = Concat<axis=0>(f, heads); y = Reshape(x, t)",
            "float32[?, ?, ?, ?]",
        ),
        ("y = Squeeze(x)", "float32[...]"),
        ("y = com.microsoft.QuickGelu(x)", "float32[?, 3, 4]"),
        (BRANCHES.format("Concat<axis=1>(x, x)"), "float32[?, ?, 4]"),
        (BRANCHES.format("Flatten(x)"), "float32[...]"),
        (LOOP.format("Concat<axis=1>(s, x)"), "float32[?, ?, ?]"),
        (LOOP.format("Unsqueeze(s, i0)"), "float32[...]"),
    ],
)
def test_inferred_type(body, wanted):
    feeds = {"x": rand(2, 3, 4), "n": i64(2), "flag": bools(True)}
    # The file's own claim about `y` is wrong, and is ignored.
    options = {"dims": {"x": ["batch", 3, 4]}, "outputs": "float[7] y"}
    case = make(17, body.replace(";", "\n"), feeds, CONSTANTS, **options)
    assert str(structure_of(load(case)).module.type_of("y")) == wanted
