"""Window functions and the mel filter bank: tables that are worked out while tracing."""

from collections.abc import Sequence

import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.lowering import Context, lowering
from onnx2jax.ops.attributes import with_attributes_of


def _cosine_sum(
    ctx: Context,
    weights: Sequence[float],
    size: NDArray,
    *,
    output_datatype: int = 1,
    periodic: int = 1,
) -> NDArray:
    count = size.item()
    ctx.reserve([count, len(weights)], np.dtype(float))
    angles = 2 * np.pi * np.arange(count) / (count if periodic else count - 1)
    window: NDArray = np.cos(np.outer(angles, range(len(weights)))) @ np.array(weights)
    return window.astype(dtypes.from_onnx(output_datatype))


@lowering("HannWindow", since=17, folds=True, host=True, static=("size",))
@with_attributes_of(_cosine_sum)
def hann(ctx: Context, size: NDArray, **attributes: int) -> NDArray:
    return _cosine_sum(ctx, (0.5, -0.5), size, **attributes)


@lowering("HammingWindow", since=29, folds=True, host=True, static=("size",))
@with_attributes_of(_cosine_sum)
def hamming(
    ctx: Context, size: NDArray, *, alpha: float = 0.54, beta: float = 0.46, **attributes: int
) -> NDArray:
    return _cosine_sum(ctx, (alpha, -beta), size, **attributes)


@lowering("HammingWindow", since=17, folds=True, host=True, static=("size",))
@with_attributes_of(_cosine_sum)
def hamming_17(ctx: Context, size: NDArray, **attributes: int) -> NDArray:
    return _cosine_sum(ctx, (25 / 46, -21 / 46), size, **attributes)


@lowering("BlackmanWindow", since=17, folds=True, host=True, static=("size",))
@with_attributes_of(_cosine_sum)
def blackman(ctx: Context, size: NDArray, **attributes: int) -> NDArray:
    return _cosine_sum(ctx, (0.42, -0.5, 0.08), size, **attributes)


@lowering(
    "MelWeightMatrix",
    since=17,
    folds=True,
    host=True,
    static=("bands", "dft_length", "sample_rate", "lower_hertz", "upper_hertz"),
)
def mel_weight_matrix(
    ctx: Context,
    bands: NDArray,
    dft_length: NDArray,
    sample_rate: NDArray,
    lower_hertz: NDArray,
    upper_hertz: NDArray,
    *,
    output_datatype: int = 1,
) -> NDArray:
    length, rate = dft_length.item(), sample_rate.item()
    ctx.reserve([length // 2 + 1, bands.item()], np.dtype(float))
    limits = np.array([lower_hertz.item(), upper_hertz.item()], np.float64)
    if limits.min() < 0 or (length + 1) * limits.max() // rate > length // 2:
        raise ValueError(f"the edges {limits.tolist()} must lie from 0 to below {rate / 2} Hz")
    low, high = 2595 * np.log10(1 + limits / 700)
    # The spec leaves the corners open. onnxruntime's stop one step short of the upper edge, and
    # are rounded down to whole bins.
    mels = np.linspace(low, high, bands.item() + 2, endpoint=False)
    corners = np.floor((length + 1) * 700 * (10 ** (mels / 2595) - 1) / rate)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    distance = np.arange(length // 2 + 1)[:, None] - peak
    reach = np.maximum(np.where(distance < 0, peak - left, right - peak), 1)
    triangles: NDArray = np.maximum(1 - abs(distance) / reach, 0)
    return triangles.astype(dtypes.from_onnx(output_datatype))
