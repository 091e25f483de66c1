import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax import InputError, OperatorError
from tests.kit import assert_matches, expected, f32, i64, load, make, rand
from tests.models import encoder, mlp


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def identity(dtype):
    case = make(21, "y = Identity(x)", {"x": np.zeros(1, dtype)}, dims={"x": ["n"]})
    return load(case)


@pytest.mark.parametrize(
    "given",
    [
        np.array([1.5, 2]),
        np.array([1.5, 2], np.float16),
        np.array([1.5, 2], ">f4"),
        np.array([1.5, 0, 2], np.float32)[::2],
        jnp.array([1.5, 2]),
        jnp.array([1.5, 2], jnp.bfloat16),
        [1.5, 2],
        (1.5, 2),
        OnlyDLPack(np.array([1.5, 2])),
    ],
)
def test_float_input_takes_what_users_pass(given):
    y = identity(np.float32)(given)["y"]
    assert isinstance(y, jax.Array)
    assert (y.dtype, y.tolist()) == (np.float32, [1.5, 2])


@pytest.mark.parametrize(
    "given", [np.array([0, 1], np.int32), jnp.array([0, 1]), [0, 1], np.array([False, True])]
)
def test_int64_input_takes_narrower_integers(given):
    y = identity(np.int64)(given)["y"]
    assert (y.dtype, y.tolist()) == (np.int64, [0, 1])


def test_scalars_and_python_integers_convert():
    model = load(make(21, "y = Neg(x)", {"x": f32(0)}))
    assert [model(x)["y"].item() for x in (2, 2.0, np.float64(2), jnp.asarray(2.0))] == [-2] * 4


@pytest.mark.parametrize(
    ("dtype", "given", "message"),
    [
        (np.int32, i64([2**31]), "cannot hold the int64 value 2147483648"),
        (np.uint8, [-1], "cannot hold the int64 value -1"),
        (np.uint64, i64([-1]), "cannot hold the int64 value -1"),
        (np.int8, jnp.array([300]), "cannot hold the int32 value 300"),
        (np.float32, [2**24 + 1], "cannot hold the int64 value 16777217"),
        (np.float32, np.array([1e300]), r"cannot hold the float64 value 1e\+300"),
        (jnp.float4_e2m1fn, f32([100]), "cannot hold the float32 value 100"),
        (jnp.float4_e2m1fn, f32([np.nan]), "cannot hold the float32 value nan"),
        (np.bool_, [2], "cannot hold the int64 value 2"),
        (np.int64, f32([1.5]), "must be int64, but it is float32"),
        (np.float32, np.zeros(1, np.uint8), "must be float32, but it is uint8"),
        (np.float32, ["1"], "must be float32, but it is <U1"),
        (np.float32, [[1], [2, 3]], "cannot be read as an array"),
        (np.float32, None, "but it is None"),
        (np.float32, jax.ShapeDtypeStruct((1,), np.float32), "has no values"),
    ],
)
def test_lossy_or_meaningless_conversion_is_refused(dtype, given, message):
    with pytest.raises(InputError, match=f"input 'x' .*{message}"):
        identity(dtype)(given)


def test_inputs_go_by_position_keyword_or_mapping():
    case = encoder()
    model, (ids, mask) = load(case), case.feeds.values()
    for outputs in (model(ids, mask), model(mask=mask, ids=ids), model({"mask": mask}, ids=ids)):
        assert list(outputs) == ["hidden", "best"]
        assert_matches(case, list(outputs.values()), expected(case))
    assert model.cache_info().misses == 1


IDS = np.ones((2, 3), np.int64)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((IDS,), {}, r"missing input 'mask'.*int64\[batch, sequence\]"),
        ((IDS,), {"masks": IDS}, "unknown input 'masks'. Did you mean 'mask'"),
        ((IDS, IDS, IDS), {}, "3 positional inputs"),
        ((IDS, IDS), {"ids": IDS}, "'ids' was given twice"),
        ((IDS, IDS[0]), {}, "'mask' must have rank 2.*has rank 1"),
        ((IDS, IDS[:, :2]), {}, r"'sequence' is 3 in 'ids' \(axis 1\) but 2 in 'mask' \(axis 1\)"),
    ],
)
def test_wrong_inputs_are_named(args, kwargs, message):
    with pytest.raises(InputError, match=message):
        load(encoder())(*args, **kwargs)


def test_wrong_fixed_size_gives_both_values():
    with pytest.raises(InputError, match=r"'x' must have size 4 on axis 1.*has size 7"):
        load(mlp())(rand(2, 7))


def test_failing_node_is_named_and_leaves_the_model_usable():
    case = make(
        21, "y = Reshape(x, pairs)", {"x": rand(4)}, {"pairs": i64([-1, 2])}, dims={"x": ["n"]}
    )
    model = load(case)
    with pytest.raises(
        OperatorError, match=r"node 'y' \(Reshape, opset 21\).*float32\[3\].*\[-1, 2\]"
    ):
        model(rand(3))
    assert model(rand(4))["y"].shape == (2, 2)


def test_specs_show_symbols():
    [spec] = load(mlp()).inputs
    assert (spec.name, spec.dtype, spec.shape) == ("x", np.float32, ("batch", 4))


def test_dimensions_and_shapes_resolve_without_compiling():
    model = load(encoder())
    feeds = dict.fromkeys(("ids", "mask"), jax.ShapeDtypeStruct((8, 5), np.int32))
    assert model.dynamic_dims(feeds) == {"batch": 8, "sequence": 5}
    shapes = model.resolved_shapes(feeds)
    assert [shapes[name] for name in ("ids", "places", "hidden", "best")] == [
        (8, 5),
        (5, 4),
        (8, 5, 4),
        (8, 5),
    ]
    assert model.cache_info().misses == 0


def test_dynamic_dims_reports_a_clash_that_would_broadcast():
    with pytest.raises(InputError, match="'batch' is 2 in 'ids'"):
        load(encoder()).dynamic_dims(IDS, IDS[:1])


def test_input_buffer_may_be_refilled_after_the_call():
    body = "a = MatMul(w, w)\n b = MatMul(a, w)\n c = ReduceMax<keepdims=0>(b)\n y = Mul(x, c)"
    model = load(make(17, body, {"x": rand(65536), "w": rand(300, 300)}))
    block, w = np.zeros(65536 + 16, np.float32), jnp.eye(300)
    start = -block.ctypes.data % 64 // 4  # JAX shares a buffer that is aligned like this
    buffer, outputs = block[start : start + 65536], []
    for frame in range(6):
        buffer[:] = frame
        outputs.append(model(buffer, w)["y"])
    assert [y[-1].item() for y in outputs] == list(range(6))
