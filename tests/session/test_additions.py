"""What onnxruntime's options were given and cannot give back: weights, adapters and the seed."""

import gc
import pickle
import subprocess
import sys
import weakref

import onnx
import onnxruntime as ort
import pytest

from onnx2jax import InferenceSession, InputError, Onnx2JaxError, patch_onnxruntime
from onnx2jax.support import recording
from tests.kit import assert_matches, bools, f32, f64, i64, make

CASE = make(
    18, "h = Add(x, w)\n y = Mul(h, v)", {"x": f32([1, 2])}, {"w": f32([3, 4]), "v": f32([1, 2])}
)
MODEL, FEEDS, WANT = CASE.model.SerializeToString(), CASE.feeds, [f32([4, 12])]
value_of = ort.OrtValue.ortvalue_from_numpy


def both(model, fill, feeds=FEEDS):
    """Our results and onnxruntime's, from the same options."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    kept = fill(options)  # onnxruntime does not keep the values alive
    results = [x(model, options).run(None, feeds) for x in (InferenceSession, ort.InferenceSession)]
    del kept
    return results


def adding(method, **arrays):
    def fill(options):
        values = {name: value_of(array) for name, array in arrays.items()}
        if method == "add_initializer":
            for item in values.items():
                options.add_initializer(*item)
        else:
            options.add_external_initializers([*values], [*values.values()])
        return values

    return fill


def test_added_initializers_replace_weights_of_any_kind():
    body = """
        c = Constant<value = float[2] {1, 1}>()
        s = Constant<value_float = 1.0>()
        g = Gather(w, order)
        b = If(flag) <
            then_branch = t () => (float[2] r) <float[2] inner = {0, 0}> { r = Add(g, inner) },
            else_branch = e () => (float[2] q) { q = Neg(g) }>
        y = Sum(x, c, s, b)"""
    feeds = {**FEEDS, "flag": bools(True)}
    case = make(18, body, feeds, {"w": f32([3, 4]), "order": i64([0, 1])})
    new = {"w": f32([10, 20]), "order": i64([1, 0]), "c": f32([100, 200]), "s": f32(1000)}
    fill = adding("add_initializer", **new, inner=f32([1e4, 2e4]), of_another_model=f32([1]))
    got, want = both(case.model.SerializeToString(), fill, feeds)
    assert_matches(case, got, want)
    assert got[0].tolist() == [11121, 21212]


@pytest.fixture
def external(tmp_path):
    """The path of the model, with each weight in a file of its name."""
    model, path = onnx.ModelProto.FromString(MODEL), tmp_path / "model.onnx"
    onnx.save(
        model, path, save_as_external_data=True, size_threshold=0, all_tensors_to_one_file=False
    )
    (tmp_path / "w").unlink()
    return path


def test_external_initializers_need_no_file(external):
    got, want = both(external, adding("external", w=f32([5, 6])))
    assert_matches(CASE, got, want)
    assert got[0].tolist() == [6, 16]


@pytest.mark.parametrize("as_bytes", [False, True])
def test_external_data_in_another_folder(external, as_bytes):
    (folder := external.parent / "other").mkdir()
    f32([5, 6]).tofile(folder / "w")
    f32([2, 2]).tofile(folder / "v")  # there is another beside the model
    options = ort.SessionOptions()
    entry = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(entry, str(folder))
    session = InferenceSession(external.read_bytes() if as_bytes else external, options)
    assert session.run(None, FEEDS)[0].tolist() == [12, 16]


def test_external_files_in_memory(external):
    files, options = {"w": bytearray(f32([5, 6])), "v": f32([2, 2]).tobytes()}, []

    def fill(given):
        given.add_external_initializers_from_files_in_memory([*files], [*files.values()], [8, 8])
        options.append(given)

    got, want = both(external.read_bytes(), fill)
    assert_matches(CASE, got, want)
    assert got[0].tolist() == [12, 16]
    files["w"].clear()  # a view of it, kept with the options, would forbid that


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (adding("add_initializer", w=f64([5, 6])), r"'w' is float32\[2\].*take float64\[2\]"),
        (adding("external", w=f32([5])), r"'w' is float32\[2\].*take float32\[1\]"),
        (adding("external", ww=f32([5, 6])), "given 'ww'.*no such initializer. Did you mean 'w'"),
    ],
)
def test_added_weights_must_fit(fill, message):
    with pytest.raises(InputError, match=message):
        both(MODEL, fill)


def test_adapters_are_refused(tmp_path):
    file, adapter, options = ort.AdapterFormat(), ort.LoraAdapter(), ort.RunOptions()
    file.set_parameters(parameters := {"w": value_of(f32([5, 6]))})
    file.export_adapter(path := str(tmp_path / "lora.onnx_adapter"))
    adapter.Load(path)
    options.add_active_adapter(adapter)
    model = onnx.ModelProto.FromString(MODEL)
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [2]))
    session = InferenceSession(model.SerializeToString())
    with pytest.raises(Onnx2JaxError, match=r"active adapter.*parameters as inputs"):
        session.run(None, FEEDS, options)
    assert_matches(CASE, session.run(None, FEEDS | parameters), [f32([6, 16])])


def test_weights_that_were_added_before_the_patch_count():
    adding("add_initializer", w=f32([5, 6]))(options := ort.SessionOptions())
    with patch_onnxruntime():
        assert ort.InferenceSession(MODEL, options).run(None, FEEDS)[0].tolist() == [6, 16]


def test_seed_makes_later_sessions_repeat(monkeypatch):
    monkeypatch.setattr(recording, "_seed", None)
    model = make(18, "y = RandomNormalLike(x)", FEEDS).model.SerializeToString()

    def draws(seed=None):
        if seed is not None:
            ort.set_seed(seed)
        session = InferenceSession(model)
        return [session.run(None, FEEDS)[0].tolist() for _ in range(2)]

    assert draws() != draws()
    first, again, other = draws(-1), draws(-1), draws(2)
    assert first == again != other
    assert first[0] != first[1]
    assert_matches(CASE, InferenceSession(MODEL).run(None, FEEDS), WANT)


@pytest.mark.parametrize("order", ["onnx2jax, onnxruntime", "onnxruntime, onnx2jax"])
def test_recording_starts_once_both_are_imported(order):
    first, second = order.split(", ")
    script = f"""
import sys
sys.path[:0] = {sys.path!r}
import {first}
assert not {{"{second}", "jax", "onnx"}} & sys.modules.keys()
import {second}
import numpy
from onnx2jax.support import recording
options = onnxruntime.SessionOptions()
options.add_initializer("w", onnxruntime.OrtValue.ortvalue_from_numpy(numpy.ones(2)))
onnxruntime.set_seed(7)
extension = onnxruntime.capi.onnxruntime_pybind11_state
print(*recording.additions_to(options).weights, recording.seed(), type(extension.__loader__))
"""
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert out.startswith("w 7 ")
    assert "ExtensionFileLoader" in out


def test_recording_changes_nothing_else():
    options = type("Unhashable", (ort.SessionOptions,), {"__hash__": None})()
    options.add_initializer("w", value := value_of(f32([5, 6])))
    with pytest.raises(Exception, match="already"):
        options.add_initializer("w", value_of(f32([7, 8])))
    assert InferenceSession(MODEL, options).run(None, FEEDS)[0].tolist() == [6, 16]
    assert pickle.loads(pickle.dumps(ort.set_seed)) is ort.set_seed
    assert ort.set_seed.__doc__.startswith("set_seed(")
    alive = weakref.ref(value)
    del options, value
    gc.collect()
    assert alive() is None


def test_another_layout_of_the_cache_is_refused():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.gqa_value_layout", "BNHS")
    with pytest.raises(InputError, match=r"gqa_value_layout is 'BNHS'.*Leave that entry out"):
        InferenceSession(MODEL, options)
