"""Old opsets, window attributes, indexing, recurrent layers and quantisation."""

import numpy as np
from onnx import TensorProto, helper

from tests.cases import case
from tests.kit import I64_MAX, I64_MIN, f32, i8, i32, i64, make, ramp, rand, randint, u8

# Old opsets


@case
def softmax11_flattens_from_axis():
    """Before opset 13 the default axis is 1, and all dims from it on form one row."""
    return make(11, "y = Softmax(x)", {"x": rand(2, 3, 4)})


@case
def upsample7_nearest_attribute_scales():
    body = 'y = Upsample<mode="nearest", scales=[1.0, 1.0, 2.0, 3.0]>(x)'
    return make(7, body, {"x": ramp(1, 2, 2, 3)})


@case
def resize10_linear_is_asymmetric():
    """Opset 10 has no coordinate mode: the source position is output position / scale."""
    return make(
        10, 'y = Resize<mode="linear">(x, s)', {"x": rand(1, 1, 3, 4)}, {"s": f32([1, 1, 2, 2])}
    )


@case
def resize11_empty_roi_and_scales():
    """Opset 11 passes zero-length tensors for the inputs it does not use."""
    body = (
        'y = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">'
        "(x, roi, scales, sizes)"
    )
    return make(
        11,
        body,
        {"x": rand(1, 2, 3, 4)},
        {"roi": f32([]), "scales": f32([]), "sizes": i64([1, 2, 5, 7])},
    )


@case
def resize_nearest_asymmetric_rounds():
    """The default nearest_mode is round_prefer_floor, so this is not a plain repeat."""
    body = 'y = Resize<mode="nearest", coordinate_transformation_mode="asymmetric">(x, , s)'
    return make(13, body, {"x": ramp(1, 1, 4, 4)}, {"s": f32([1, 1, 3, 2])})


@case
def clip6_attribute_bounds():
    body = "y = Clip<min=-0.25, max=0.5>(x)\n z = Clip<min=0.0>(x)"
    return make(9, body, {"x": rand(3, 4)}, outputs="y, z")


@case
def pad2_attributes():
    body = """
        y = Pad<pads=[0, 2, 1, 1], value=7.0>(x)
        z = Pad<pads=[1, 2, 0, 1], mode="reflect">(x)"""
    return make(9, body, {"x": ramp(3, 4)}, outputs="y, z")


@case
def slice1_attributes():
    body = f"y = Slice<starts=[1, -3], ends=[{I64_MAX}, -1], axes=[2, 0]>(x)"
    return make(9, body, {"x": ramp(4, 2, 3)}, outputs="float[2, 2, 2] y")


@case
def squeeze_unsqueeze_split11_attributes():
    body = """
        s = Squeeze<axes=[-1, 0]>(x)
        u = Unsqueeze<axes=[-1, 1]>(s)
        y, z = Split<axis=-2, split=[1, 4]>(u)"""
    return make(11, body, {"x": ramp(1, 2, 5, 1)}, outputs="y, z")


@case
def add6_broadcast_at_axis():
    """`axis` lines the second operand up with that dim, not with the last one."""
    x, b = ramp(2, 3, 3), f32([10, 20, 30])
    return make(
        6, "y = Add<broadcast=1, axis=1>(x, b)", {"x": x}, {"b": b}, oracle=[x + b[:, None]]
    )


@case
def opset9_classifier_head():
    body = """
        n = BatchNormalization<epsilon=0.001, momentum=0.9>(x, scale, bias, mean, var)
        f = Flatten(n)
        d = Dropout<ratio=0.5>(f)
        g = Gemm<transB=1, alpha=0.5, beta=2.0>(d, w, c)
        y, i = TopK<k=2>(g)"""
    consts = {
        "scale": rand(3),
        "bias": rand(3, seed=1),
        "mean": rand(3, seed=2),
        "var": ramp(3),
        "w": rand(5, 12),
        "c": rand(5),
    }
    return make(9, body, {"x": rand(2, 3, 2, 2)}, consts, outputs="y, i")


# Pooling and convolution


@case
def avgpool_ceil_counts_pads_but_not_overhang():
    body = (
        "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], "
        "ceil_mode=1, count_include_pad=1>(x)"
    )
    return make(19, body, {"x": ramp(1, 1, 4, 6)})


@case
def avgpool_same_lower_counts_pads():
    body = 'y = AveragePool<kernel_shape=[4, 3], auto_pad="SAME_LOWER", count_include_pad=1>(x)'
    return make(19, body, {"x": ramp(1, 2, 5, 4)})


@case
def maxpool_ceil_drops_window_in_padding():
    """All inputs are negative, so padding with zero would show."""
    body = "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)"
    return make(22, body, {"x": -ramp(1, 1, 5, 4)})


@case
def maxpool_indices_span_batch_and_channels():
    body = "y, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)"
    return make(12, body, {"x": rand(2, 2, 4, 4)}, outputs="y, i")


@case
def conv_same_lower_even_kernel_strided():
    body = 'y = Conv<auto_pad="SAME_LOWER", strides=[2, 1]>(x, w, b)'
    return make(11, body, {"x": rand(1, 2, 5, 6)}, {"w": rand(3, 2, 2, 4), "b": rand(3)}, atol=1e-5)


@case
def conv_grouped_dilated_uneven_pads():
    body = "y = Conv<group=2, dilations=[2, 1], pads=[0, 2, 3, 1], strides=[1, 2]>(x, w)"
    return make(11, body, {"x": rand(2, 4, 6, 5)}, {"w": rand(6, 2, 3, 2)}, atol=1e-5)


@case
def convtranspose_groups_output_padding():
    body = (
        "y = ConvTranspose<group=2, strides=[2, 3], pads=[1, 0, 0, 1], "
        "output_padding=[1, 2]>(x, w, b)"
    )
    return make(11, body, {"x": rand(1, 4, 3, 2)}, {"w": rand(4, 3, 3, 2), "b": rand(6)}, atol=1e-5)


@case
def convtranspose_output_shape_crops():
    """The odd cell is cropped from the start unless auto_pad is SAME_UPPER."""
    body = "y = ConvTranspose<strides=[2, 2], output_shape=[6, 7]>(x, w)"
    return make(11, body, {"x": rand(1, 2, 3, 4)}, {"w": rand(2, 1, 3, 3)}, atol=1e-5)


# Indexing and shapes


@case
def slice_backwards_to_int64_min():
    body = "y = Slice(x, last, low, axis, back)\n z = Slice(x, high, one, axis, back2)"
    consts = {
        "last": i64([-1]),
        "low": i64([I64_MIN]),
        "high": i64([I64_MAX]),
        "one": i64([1]),
        "axis": i64([-1]),
        "back": i64([-1]),
        "back2": i64([-2]),
    }
    return make(13, body, {"x": ramp(2, 7)}, consts, outputs="y, z")


@case
def slice_empty_results():
    body = "y = Slice(x, zero, three, one, back)\n z = Slice(x, far, end)"
    consts = {
        "zero": i64([0]),
        "three": i64([3]),
        "one": i64([1]),
        "back": i64([-1]),
        "far": i64([9]),
        "end": i64([I64_MAX]),
    }
    return make(13, body, {"x": ramp(2, 5)}, consts, outputs="y, z")


@case
def gather_negative_runtime_indices():
    body = """
        y = Gather<axis=-1>(x, i)
        z = GatherElements<axis=-2>(x, i)
        w = GatherND(x, i)"""
    return make(13, body, {"x": ramp(3, 4), "i": i64([[-1, 0], [-3, -2]])}, outputs="y, z, w")


@case
def pad_negative_crops():
    return make(13, "y = Pad(x, p, v)", {"x": ramp(3, 5)}, {"p": i64([1, -2, -1, 1]), "v": f32(9)})


@case
def reshape_zero_copies_dim_unless_allowzero():
    body = """
        c = Reshape(w, keep)
        y = Add(x, c)
        z = Reshape<allowzero=1>(e, literal)"""
    consts = {"w": ramp(2, 3, 2), "keep": i64([0, -1]), "literal": i64([0, 4])}
    return make(14, body, {"x": rand(2, 6), "e": rand(4, 0)}, consts, outputs="y, z")


@case
def zero_size_past_in_attention():
    """The first decoding step gets a cache of length zero."""
    body = """
        y = Concat<axis=1>(past, x)
        t = Transpose<perm=[0, 2, 1]>(past)
        s = MatMul(x, t)
        p = Softmax(s)
        z = MatMul(p, past)"""
    return make(
        17,
        body,
        {"past": rand(1, 0, 4), "x": rand(1, 2, 4)},
        outputs="y, z",
        dims={"past": ["b", "p", 4], "x": ["b", "n", 4]},
    )


@case
def rank0_tensors_throughout():
    body = """
        a = Mul(x, x)
        y = ReduceSum(a)
        s = Shape(y)
        n = Size(y)
        z = Reshape(v, s)"""
    return make(13, body, {"x": f32(1.5), "v": f32([[4]])}, outputs="y, s, n, float z")


@case
def expand_broadcasts_both_ways():
    return make(13, "y = Expand(x, s)", {"x": ramp(2, 1, 3)}, {"s": i64([4, 1])})


# Recurrent layers


@case
def lstm_bidirectional_sequence_lens():
    """The reverse pass starts at each row's own last step; Y is zero past that step."""
    body = 'y, h, c = LSTM<hidden_size=3, direction="bidirectional">(x, w, r, b, lens)'
    return make(
        14,
        body,
        {"x": rand(4, 3, 2), "lens": i32([4, 1, 3])},
        {"w": rand(2, 12, 2), "r": rand(2, 12, 3), "b": rand(2, 24)},
        outputs="y, h, c",
        atol=1e-5,
    )


@case
def gru_linear_before_reset_skips_first_output():
    body = '"", y = GRU<hidden_size=3, linear_before_reset=1>(x, w, r, b, , h0)'
    return make(
        14,
        body,
        {"x": rand(4, 2, 2), "h0": rand(1, 2, 3)},
        {"w": rand(1, 9, 2), "r": rand(1, 9, 3), "b": rand(1, 18)},
        atol=1e-5,
    )


@case
def lstm_batch_first_layout():
    body = "y, h = LSTM<hidden_size=3, layout=1>(x, w, r, b)"
    return make(
        14,
        body,
        {"x": rand(2, 4, 5)},
        {"w": rand(1, 12, 5), "r": rand(1, 12, 3), "b": rand(1, 24)},
        outputs="y, h",
        atol=1e-5,
        oracle="reference",
    )


# Quantisation. Scales are powers of two, so rounding does not depend on evaluation order.


@case
def quantize_ties_to_even_then_adds_zero_point():
    body = "y = QuantizeLinear(x, s, odd)\n z = QuantizeLinear(x, s)"
    x = f32([0.25, 0.75, 1.25, -0.25, -0.75, 1000, -1000, 63.25])
    return make(13, body, {"x": x}, {"s": f32(0.5), "odd": i8(-3)}, outputs="y, z")


@case
def dequantize_per_channel_does_not_wrap():
    body = "y = DequantizeLinear<axis=0>(x, s, zp)"
    return make(
        13, body, {"x": i8([[-128, 127], [127, -128]])}, {"s": f32([0.5, 4]), "zp": i8([100, -100])}
    )


@case
def qlinearconv_per_channel_bias_padding():
    """Padding stands for real zero, which is the input's zero point."""
    body = "y = QLinearConv<pads=[1, 1, 1, 1]>(x, xs, xz, w, ws, wz, ys, yz, b)"
    consts = {
        "xs": f32(2**-4),
        "xz": u8(121),
        "w": randint(3, 2, 3, 3, dtype="int8") // 2,
        "ws": f32([2**-6, 2**-7, 2**-5]),
        "wz": i8([0, 0, 0]),
        "ys": f32(0.5),
        "yz": u8(128),
        "b": i32([4001, -9000, 77]),
    }
    return make(10, body, {"x": randint(1, 2, 4, 4, dtype="uint8", seed=1)}, consts)


@case
def matmulinteger_sum_above_2_24():
    a, b = randint(2, 1200, dtype="uint8") | 192, randint(1200, 3, dtype="uint8", seed=1) | 192
    return make(
        10, "y = MatMulInteger(a, b, az, bz)", {"a": a}, {"b": b, "az": u8(3), "bz": u8([1, 0, 7])}
    )


@case
def dequantize_int4_blocks_odd_count():
    """Fifteen packed nibbles, and a last block that is shorter than the others."""
    w = helper.make_tensor("w", TensorProto.INT4, [3, 5], np.arange(-8, 7))
    body = "d = DequantizeLinear<axis=1, block_size=2>(w, s)\n y = MatMul(x, d)"
    return make(21, body, {"x": rand(2, 3)}, {"w": w, "s": ramp(3, 3) / 8}, atol=1e-5)
