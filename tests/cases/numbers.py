"""Integer signs and widths, float precision, casts, NaN, infinity and ties."""

import numpy as np

from tests.cases import case
from tests.kit import INF, NAN, f16, f32, f64, i8, i32, i64, make, rand, u8, u64


@case
def div_int_truncates_toward_zero():
    return make(14, "y = Div(a, b)", {"a": i64([7, -7, 7, -7, -1]), "b": i64([2, 2, -2, -2, 5])})


@case
def mod_signs_above_2_53():
    body = "y = Mod(a, b)"
    return make(13, body, {"a": i64([2**53 + 1, -(2**53) - 1, 2**62 + 3]), "b": i64([10, 10, -7])})


@case
def pow_negative_base():
    body = "y = Pow(i, n)\n z = Pow(x, n)"
    feeds = {"i": i64([-3, -2, 0, 7]), "x": f32([-3, -0.5, 0, 2]), "n": i64([3, 4, 0, 12])}
    return make(15, body, feeds, outputs="y, z")


@case
def int32_above_2_24_stays_exact():
    body = "y = Div(a, one)\n z = MatMul(a, b)\n w = ReduceSum<keepdims=0>(a)"
    return make(
        13,
        body,
        {"a": i32([[2**24 + 1, 2**24 + 4]]), "b": i32([[3], [1]])},
        {"one": i32(1)},
        outputs="y, z, w",
    )


@case
def int64_hash_from_small_inputs():
    """Inputs and outputs fit in 32 bits; the values in between do not."""
    body = "p = Mul(x, k)\n y = Mod(p, m)"
    return make(13, body, {"x": i64([1, 77, 50256])}, {"k": i64(2654435761), "m": i64(1000003)})


@case
def int64_neighbours_above_2_53():
    body = "y = Sub(a, b)\n e = Equal(a, b)\n m = Max(a, b)\n i = ArgMax<keepdims=0>(a)"
    feeds = {"a": i64([2**53, 2**53 + 1, -(2**62)]), "b": i64([2**53 + 1, 2**53 + 1, 1 - 2**62])}
    return make(13, body, feeds, outputs="y, e, m, i")


@case
def uint64_top_bit():
    body = 'y = BitShift<direction="RIGHT">(a, n)\n g = Greater(a, n)\n d = Div(a, n)'
    feeds = {"a": u64([2**64 - 1, 2**63 + 5, 9]), "n": u64([1, 63, 2])}
    return make(14, body, feeds, outputs="y, g, d")


@case
def float64_keeps_its_digits():
    body = "s = Add(x, one)\n y = Sub(s, one)\n z = MatMul(m, m)\n e = Exp(m)"
    feeds = {"x": f64([1e-12, 3e-10]), "m": rand(3, 3, dtype="float64")}
    return make(13, body, feeds, {"one": f64(1)}, outputs="y, z, e", rtol=1e-12, atol=1e-15)


@case
def float64_inside_float32_model():
    body = """
        d = Cast<to=11>(x)
        s = Add(d, big)
        r = Mod<fmod=1>(s, period)
        y = Cast<to=1>(r)"""
    return make(13, body, {"x": f32([0.25, 1.5, 6])}, {"big": f64(1.7e9 + 1), "period": f64(60)})


@case
def float16_mean_accumulates_wide():
    """The sum would overflow float16; the mean does not."""
    x = np.full((2, 512), 300, np.float16)
    return make(13, "y = ReduceMean<axes=[1]>(x)", {"x": x}, rtol=2e-3)


@case
def float16_layernorm_large_values():
    """stash_type defaults to float32, where the squares fit."""
    x = (rand(2, 16) * 3000).astype(np.float16)
    return make(
        17, "y = LayerNormalization(x, g)", {"x": x}, {"g": f16([1] * 16)}, rtol=4e-3, atol=4e-3
    )


@case
def large_logits_do_not_overflow():
    body = "y = ReduceLogSumExp<axes=[1]>(x)\n z = Softplus(x)\n l = LogSoftmax(x)\n s = Sigmoid(x)"
    return make(13, body, {"x": f32([[200, 199, -200], [-300, -301, -302]])}, outputs="y, z, l, s")


@case
def cast_float_to_int_and_bool():
    body = "y = Cast<to=7>(x)\n b = Cast<to=9>(v)"
    feeds = {"x": f32([-2.7, -0.5, 0.99, 2.5, 3e9]), "v": f32([0.0, -0.0, 0.1, NAN, -INF])}
    return make(13, body, feeds, outputs="y, b")


@case
def cast_narrowing_wraps():
    body = "y = Cast<to=3>(x)\n z = Cast<to=6>(x)\n b = Cast<to=9>(x)"
    return make(13, body, {"x": i64([200, -129, 2**32, 2**31, 0])}, outputs="y, z, b")


@case
def cast_round_trip_loses_precision():
    """A compiler must not drop a pair of casts through a narrower float."""
    body = "h = Cast<to=10>(x)\n y = Cast<to=1>(h)\n b = Cast<to=16>(x)\n z = Cast<to=1>(b)"
    x = f32([1.0001, 2049, 65519, 65520, -1e6, 3e-6, 1 + 2**-8])
    return make(13, body, {"x": x}, outputs="y, z", rtol=0, atol=0)


@case
def narrow_integers_wrap():
    body = "y = Sub(a, b)\n z = Mul(c, c)"
    feeds = {"a": u8([3, 200]), "b": u8([5, 100]), "c": i8([100, -128, 12])}
    return make(14, body, feeds, outputs="y, z")


@case
def nan_passes_through_max_min_relu_clip():
    body = "y = Max(a, b)\n z = Min(a, b)\n r = Relu(a)\n c = Clip(a, lo, hi)"
    feeds = {"a": f32([NAN, 1, -INF, INF, NAN]), "b": f32([2, NAN, 0, 0, NAN])}
    return make(13, body, feeds, {"lo": f32(-1), "hi": f32(6)}, outputs="y, z, r, c")


@case
def clip_only_max_and_crossed_bounds():
    body = "y = Clip(x, , lo)\n z = Clip(x, hi, lo)"
    return make(
        13, body, {"x": i64([-(2**40), 0, 9])}, {"lo": i64(2), "hi": i64(5)}, outputs="y, z"
    )


@case
def topk_and_argmax_ties():
    body = """
        y, i = TopK<axis=0, largest=0>(x, k)
        f = ArgMax<axis=0>(x)
        l = ArgMax<axis=0, select_last_index=1>(x)"""
    x = f32([[1, -INF], [INF, -INF], [1, -INF], [INF, -INF], [0, -INF]])
    return make(13, body, {"x": x}, {"k": i64([3])}, outputs="y, i, f, l")


@case
def softmax_with_masked_entries():
    body = "m = Where(keep, x, low)\n y = Softmax(m)"
    keep = np.tril(np.ones((3, 3), bool))
    return make(16, body, {"x": rand(2, 3, 3), "keep": keep}, {"low": f32(-INF)})


@case
def floor_of_exact_quotient():
    """Multiplying by the reciprocal instead of dividing gives 41 / 41 just under 1."""
    body = "q = Div(x, width)\n y = Floor(q)"
    return make(13, body, {"x": f32([41, 82, 123, 164, 40])}, {"width": f32(41)})
