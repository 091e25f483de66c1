import jax
import numpy as np
import pytest

from tests.kit import check, f32, i64, load, node, rand
from tests.ops.drawing import check_transformed

CLOSE = {"atol": 1e-5}


@pytest.mark.parametrize(
    ("parts", "length", "inverse", "onesided"),
    [
        (1, 5, 0, 0),
        (1, 8, 0, 0),
        (1, 1, 0, 0),
        (1, 4, 0, 1),
        (2, 7, 0, 0),
        (2, 5, 1, 0),
        (2, 9, 1, 1),
    ],
)
def test_dft(parts, length, inverse, onesided):
    consts = {"length": i64(length), "axis": i64(-3)}
    flags = {"inverse": inverse, "onesided": onesided}
    check(node("DFT", {"x": rand(2, 5, 3, parts)}, consts, case=CLOSE, **flags))


def test_dft_once_defaulted_to_axis_1():
    check(node("DFT", {"x": rand(1, 4, 3, 1)}, opset=17, case=CLOSE))


def test_stft():
    consts = {"step": i64(3), "window": rand(8)}
    check_transformed(node("STFT", {"x": rand(2, 21, 1)}, consts, case=CLOSE))


def test_stft_of_a_complex_signal():
    consts, options = {"step": i64(2), "n": i64(5)}, {"inputs": "x, step, , n", "case": CLOSE}
    check(node("STFT", {"x": rand(1, 12, 2)}, consts, onesided=0, **options))


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("name", ["Hann", "Hamming", "Blackman"])
def test_window(name, periodic):
    check(node(f"{name}Window", {"size": i64(9)}, periodic=periodic))


@pytest.mark.parametrize(("bands", "length"), [(8, 16), (40, 400)])
def test_mel_weight_matrix(bands, length):
    sizes = {"bands": i64(bands), "length": i64(length), "rate": i64(16000)}
    check(node("MelWeightMatrix", {}, sizes | {"low": f32(20), "high": f32(8000)}))


def test_float32_stft_gives_every_bin_of_a_sound_a_phase():
    signal = f32([1, 1, 1, 1, 0, 0, 0, 0]).reshape(1, 8, 1)
    case = node("STFT", {"signal": signal}, {"step": i64(4), "window": np.ones(4, np.float32)})
    [[sound, silence]] = np.asarray(jax.jit(load(case))(case.feeds)["y"])
    np.testing.assert_array_equal(sound[:, 1] / sound[:, 0], 0)
    np.testing.assert_array_equal((sound**2).sum(-1), [16, 0, 0])
    assert not silence.any()


@pytest.mark.cpu_only
def test_stft_keeps_a_quiet_bin_from_cancelling_to_zero():
    feeds = {"signal": np.array([1, -1, 2**-30, 0], np.float32).reshape(1, 4, 1)}
    case = node("STFT", feeds, {"step": i64(4), "window": np.ones(4, np.float32)})
    assert load(case)(feeds)["y"][0, 0, 0].tolist() == [2**-30, 0]
