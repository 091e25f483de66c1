"""Seeded jobs for the native kernels, and their comparison with plain JAX."""

from dataclasses import replace

import jax
import numpy as np
from hypothesis import settings

from onnx2jax.kernels.layer import Layer
from onnx2jax.kernels.window import Window
from onnx2jax.lowering.registry import make_node
from onnx2jax.ops.fused.epilogues import epilogue
from onnx2jax.runtime.host_packing import packed_on_host
from onnx2jax.support.kernel_types import Extent

#: Around the widths of vectors and of panels.
COUNTS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 33, 48, 65, 80)
STEPS = [
    make_node(name, (), (), attributes, opset=opset)
    for name, attributes, opset in [
        ("Relu", {}, 14),
        ("LeakyRelu", {"alpha": 0.2}, 16),
        ("Clip", {"min": -0.5, "max": 0.75}, 6),
        ("Affine", {"alpha": -1.5, "beta": -0.0}, 1),
        ("Affine", {"alpha": 1.0, "beta": 0.25}, 1),
        ("Sigmoid", {}, 13),
        ("HardSigmoid", {}, 6),
        ("HardSwish", {}, 14),
        ("Swish", {"alpha": 1.702}, 24),
        ("Gelu", {}, 20),
        ("Gelu", {"approximate": "tanh"}, 20),
        ("Tanh", {}, 13),
        ("Elu", {}, 6),
    ]
]


def generators():
    """As many as the profile of the property tests asks for, halved."""
    return map(np.random.default_rng, range(settings().max_examples // 2))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def window(rng, rank, cells=(1, 2, 3, 5), strides=(1, 1, 2, 3), dilations=(1, 1, 2)):
    fields = (
        tuple(pick(rng, *choices) for _ in range(rank)) for choices in (cells, strides, dilations)
    )
    return Window(*fields, tuple((pick(rng, 0, 1, 2, 4), pick(rng, 0, 1, 3)) for _ in range(rank)))


def image(rng, window, channels):
    most = {1: 150, 2: 24, 3: 7}[len(window.shape)]
    least = (max(span - sum(pads), 1) for span, pads in zip(window.spans, window.pads, strict=True))
    return normal(rng, pick(rng, 1, 2), *(n + pick(rng, 0, *range(most)) for n in least), channels)


def with_epilogue(rng, layer: Layer) -> Layer:
    steps = [pick(rng, *STEPS) for _ in range(rng.integers(3))]
    residual = pick(rng, None, normal(rng, *layer.results), normal(rng, layer.outputs))
    if residual is not None:
        steps.insert(rng.integers(len(steps) + 1), make_node("Add", (), (), {}))
    bias = pick(rng, None, normal(rng, layer.outputs), normal(rng, layer.outputs))
    return replace(layer, epilogue=epilogue(bias, residual, steps, np.dtype(np.float32)))


def padded(rng, layer: Layer) -> tuple[Layer, tuple[slice, ...]]:
    """The same job with more room, which holds NaN; and the part of its result that counts."""
    extra = [*(pick(rng, 0, 1, 5) for _ in layer.x.shape[:-1]), 0]
    x = np.pad(layer.x, [(0, n) for n in extra], constant_values=np.nan)
    roomy = replace(layer, x=x, extent=Extent(layer.x.shape[:-1], layer.results[:-1]))
    finish = layer.epilogue
    if finish.residual is not None and finish.residual.shape == layer.results:
        widths = [(0, a - b) for a, b in zip(roomy.results, layer.results, strict=True)]
        residual = np.pad(finish.residual, widths, constant_values=np.nan)
        roomy = replace(roomy, epilogue=replace(finish, residual=residual))
    return roomy, tuple(map(slice, layer.results))


def by_kernel(kernel, job, *weights):
    """Its result, whether or not it is the quickest for the job."""
    if how := kernel.packs(job):
        recipe = jax.make_jaxpr(lambda *given: how.recipe(*given, **how.options))(*weights)
        weights = packed_on_host(recipe, weights)
    return np.asarray(jax.jit(lambda *packed: kernel.run(job, *packed))(*weights))


def compare_gradients(instruction_sets, kernel, job, plain, operands, cotangent):
    want = jax.jit(lambda *x: jax.vjp(plain, *x)[1](cotangent))(*operands)
    for chosen in instruction_sets():
        got = jax.jit(lambda cotangent: kernel.pullback.run(job, cotangent))(cotangent)
        for pair in zip(map(np.asarray, got), want, strict=True):
            assert_close(*pair, (chosen.name, pair[0].shape))


def assert_close(got, want, where):
    want = np.asarray(want)
    assert got.shape == want.shape, where
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite], str(where))
    scale = max(np.abs(want[finite]).max(initial=0), 1)
    np.testing.assert_allclose(got[finite], want[finite], 1e-5, 1e-5 * scale, err_msg=str(where))
