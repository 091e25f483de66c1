"""I/O binding and `OrtValue`s. Each script runs on our session and on onnxruntime's."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto

from onnx2jax import InferenceSession, InputError, Onnx2JaxError
from onnx2jax.session import providers, values
from tests.kit import assert_matches, f32, i64, make, rand, strings

CASE = make(
    18,
    "y = Mul(x, w)\n same = Identity(x)\n next = Add(count, count)",
    {"x": rand(2, 2), "count": i64([2**40])},
    {"w": f32([2, 3])},
    outputs="y, same, next",
    dims={"x": ["n", 2]},
)
value_of = ort.OrtValue.ortvalue_from_numpy


@pytest.fixture(scope="module")
def ours():
    return InferenceSession(CASE.model)


def aligned(array):
    """JAX uses such memory without a copy."""
    room = np.zeros(array.nbytes + 64, np.uint8)
    view = room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def address(array):
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


def bound(session, **feeds):
    binding = session.io_binding()
    for name, value in (CASE.feeds | feeds).items():
        binding.bind_cpu_input(name, value)
    return binding


def outputs_in_the_order_bound(session):
    binding = bound(session)
    for name in ("next", "y", "next"):
        binding.bind_output(name)
    yield [value.has_value() for value in binding.get_outputs()]
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    yield binding.copy_outputs_to_cpu()
    binding.clear_binding_outputs()
    binding.bind_output("same")
    session.run_with_iobinding(binding, ort.RunOptions())
    yield [value.numpy() for value in binding.get_outputs()]


def addresses_that_are_refilled(session):
    x, count, y = aligned(rand(2, 2)), aligned(i64([1])), np.zeros((2, 2), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", *address(x))
    binding.bind_input("count", "cpu", 0, TensorProto.INT64, [np.int64(1)], count.ctypes.data)
    binding.bind_output("y", *address(y))
    binding.bind_output("next")
    for step in range(3):
        x += 1
        count[:] = step
        session.run_with_iobinding(binding)
        yield [y.copy(), *binding.copy_outputs_to_cpu()]


def state_that_is_updated_in_place(session):
    count, y = value_of(aligned(i64([3]))), ort.OrtValue.ortvalue_from_shape_and_type([2, 2], 1)
    binding = bound(session)
    binding.bind_ortvalue_input("count", count)
    binding.bind_ortvalue_output("next", count)
    binding.bind_ortvalue_output("y", y)
    for _ in range(3):
        session.run_with_iobinding(binding)
    yield [count.numpy(), y.numpy()]


def results_that_go_back_in(session):
    feeds = {name: value_of(x) for name, x in CASE.feeds.items()}
    for _ in range(3):
        feeds["x"], feeds["count"] = session.run_with_ort_values(["y", "next"], feeds)
    x = feeds["x"]
    yield [isinstance(x, ort.OrtValue), x.has_value(), x.is_tensor(), x.is_tensor_sequence()]
    yield [x.shape(), x.data_type(), x.element_type(), x.device_name(), x.is_sparse_tensor()]
    yield session.run(None, feeds)
    view = x.numpy()
    x.update_inplace(rand(2, 2, seed=1))
    yield [view.copy(), view.ctypes.data == x.data_ptr(), session.run(["y"], feeds)]


def no_rows(session):
    x, binding = rand(0, 2), bound(session)
    binding.bind_input("x", *address(x))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    yield binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(
    "script",
    [
        outputs_in_the_order_bound,
        addresses_that_are_refilled,
        state_that_is_updated_in_place,
        results_that_go_back_in,
        no_rows,
    ],
)
def test_script_gives_onnxruntimes_results(script, ours):
    theirs = ort.InferenceSession(CASE.model.SerializeToString())
    assert_matches(CASE, list(script(ours)), list(script(theirs)))


@pytest.mark.parametrize("shapes", ["exact", "padded"])
@pytest.mark.parametrize("body", ["y = Identity(x)", "y = Identity(x)\n z = Neg(x)"])
def test_result_shares_no_memory_with_an_input(body, shapes):
    outputs = "y, z" if "z" in body else "y"
    case = make(18, body, {"x": rand(64)}, outputs=outputs, dims={"x": ["n"]})
    session = InferenceSession(case.model, shapes=shapes)
    for _ in range(2):
        x = aligned(rand(64))
        [y] = session.run_with_ort_values(["y"], {"x": value_of(x)})
        x[:] = 0
        np.testing.assert_array_equal(y.numpy(), rand(64))


def test_results_go_back_in_without_leaving_jax(ours):
    y, count = ours.run_with_ort_values(["y", "next"], CASE.feeds)
    ours.run_with_ort_values(None, {"x": y, "count": count})
    assert isinstance(values.unwrapped(y), jax.Array)
    want = CASE.feeds["x"] * f32([2, 3])
    for convert in (np.asarray, np.from_dlpack, jnp.from_dlpack):
        np.testing.assert_array_equal(convert(y), want)
    assert y.tensor_size_in_bytes() == 16


def test_bound_run_returns_when_its_outputs_are_ready():
    x = rand(700, 700)
    session = InferenceSession(make(18, "h = MatMul(x, x)\n y = MatMul(h, h)", {"x": x}).model)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", values.wrapped(jnp.asarray(x)))
    binding.bind_output("y")
    for _ in range(2):
        session.run_with_iobinding(binding)
        assert values.unwrapped(*binding.get_outputs()).is_ready()


def test_onnxruntime_takes_our_values(ours):
    theirs = ort.InferenceSession(CASE.model.SerializeToString())
    results = ours.run_with_ort_values(["same", "next"], CASE.feeds)
    feeds = dict(zip(CASE.feeds, results, strict=True))
    assert_matches(CASE, theirs.run(None, feeds), ours.run(None, feeds))
    assert theirs.run_with_ort_values(["next"], feeds)[0].numpy() == 2**42


def test_values_stay_on_an_accelerator(monkeypatch):
    """The second of the tests' CPU devices plays the GPU."""
    cpu, gpu = jax.devices()
    monkeypatch.setitem(providers._BACKENDS, "CUDAExecutionProvider", "cpu")
    monkeypatch.setattr(values, "device_type_of", {cpu: "cpu", gpu: "cuda"}.get)
    for module in ("binding", "inference"):
        named = lambda kind, _: {"cpu": cpu, "cuda": gpu}[kind]  # noqa: E731
        monkeypatch.setattr(f"onnx2jax.session.{module}.named_device", named)
    session = InferenceSession(CASE.model, providers=[("CUDAExecutionProvider", {"device_id": 1})])
    count = session.create_ortvalue_from_shape_and_type([1], np.int64, "cuda")
    count.update_inplace(i64([2**40]))
    binding = bound(session, count=count)
    binding.bind_output("y", "cuda")
    binding.bind_output("same")
    binding.bind_ortvalue_output("next", count)
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert [x.device_name() for x in binding.get_outputs()] == ["cuda", "cpu", "cuda"]
    x = CASE.feeds["x"]
    assert_matches(CASE, binding.copy_outputs_to_cpu(), [x * f32([2, 3]), x, i64([2**42])])
    assert {x.device_name() for x in session.run_with_ort_values(None, CASE.feeds)} == {"cuda"}
    with pytest.raises(InputError, match="no fixed address"):
        count.data_ptr()


def test_bfloat16_goes_through_onnxruntimes_values():
    x, y = f32([1.5, -2]).astype(ml_dtypes.bfloat16), np.zeros(2, ml_dtypes.bfloat16)
    session = InferenceSession(make(18, "y = Neg(x)", {"x": x}).model)
    as_value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", as_value(x.view(np.uint16), TensorProto.BFLOAT16))
    binding.bind_ortvalue_output("y", as_value(y.view(np.uint16), TensorProto.BFLOAT16))
    session.run_with_iobinding(binding)
    assert y.tolist() == [-1.5, 2]


def test_values_that_are_no_numeric_tensors():
    body = """
        t = Identity(s)
        q = SequenceConstruct(x)
        m = ai.onnx.ml.ZipMap<classlabels_int64s=[7]>(x)"""
    case = make(18, body, {"s": strings(["a"]), "x": f32([[1]])}, outputs="t, q, m")
    text, sequence, maps = InferenceSession(case.model).run_with_ort_values(None, case.feeds)
    assert (text.data_type(), text.numpy().tolist()) == ("tensor(string)", ["a"])
    assert (sequence.data_type(), sequence.is_tensor_sequence()) == ("seq(tensor(float))", True)
    assert maps.data_type() == "seq(map(int64,tensor(float)))"
    with pytest.raises(InputError, match="not a tensor"):
        sequence.numpy()


def test_misfit_leaves_every_buffer_untouched(ours):
    binding, y, wrong = bound(ours), np.zeros((2, 2), np.float32), np.zeros((3, 2), np.float32)
    binding.bind_output("y", *address(y))
    binding.bind_output("same", *address(wrong))
    with pytest.raises(InputError, match=r"'same' is float32\[3, 2\].*take float32\[2, 2\]"):
        ours.run_with_iobinding(binding)
    assert not y.any()


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("bind_cpu_input", ("xx", rand(2)), "unknown input 'xx'. Did you mean 'x'"),
        ("bind_output", ("yy",), "unknown output 'yy'. Did you mean 'y'"),
        ("bind_output", ("y", "cann"), "no device cann:0"),
        ("bind_output", ("y", "cpu", 0, None, None, 64), "give element_type and shape"),
        ("bind_input", ("x", "cuda", 0, np.float32, [1, 2], 64), "use_io_binding=False"),
        ("bind_input", ("x", "cpu", 0, np.float32, [1, 2], 0), "no float32.1, 2. at the address 0"),
        ("bind_input", ("x", "cpu", 0, TensorProto.INT4, [2], 64), "int4 cannot be read"),
        ("bind_input", ("x", "cpu", 0, "real", [2], 64), "'real' is no element type"),
        ("bind_ortvalue_output", ("y", rand(2, 2)), "must be bound to an OrtValue"),
    ],
)
def test_bad_bindings(method, arguments, message, ours):
    with pytest.raises(InputError, match=message):
        getattr(ours.io_binding(), method)(*arguments)


def test_bad_runs(ours):
    binding = bound(ours)
    with pytest.raises(InputError, match="no output is bound"):
        ours.run_with_iobinding(binding)
    binding.bind_output("y")
    binding.clear_binding_inputs()
    with pytest.raises(InputError, match="missing input 'x'"):
        ours.run_with_iobinding(binding)
    with pytest.raises(InputError, match="must come from this session"):
        ours.run_with_iobinding(ort.InferenceSession(CASE.model.SerializeToString()).io_binding())
    with pytest.raises(Onnx2JaxError, match="needs onnxruntime's own engine"):
        binding.get_outputs_as_ortvaluevector()
