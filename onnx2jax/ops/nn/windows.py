"""The attributes that convolutions and pools share, as a `Window`."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from onnx2jax.kernels.window import Window
from onnx2jax.ops.attributes import require
from onnx2jax.sizes.symbolic.sizes import require_at_least, simplified

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def explicit_window(
    shape: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int]
) -> Window:
    """The window with its defaults filled in. `pads` lists all the starts, then all the ends."""
    rank = len(shape)
    for name, values, count in (
        ("strides", strides, rank),
        ("dilations", dilations, rank),
        ("pads", pads, 2 * rank),
    ):
        if values and len(values) != count:
            raise ValueError(f"{name} must have {count} entries, but it is {list(values)}")
    if min((*shape, *strides, *dilations), default=0) < 1:
        raise ValueError("kernel sizes, strides and dilations must be positive")
    pads = pads or (0,) * 2 * rank
    ones = (1,) * rank
    pairs = tuple(zip(pads[:rank], pads[rank:], strict=True))
    return Window(tuple(shape), tuple(strides or ones), tuple(dilations or ones), pairs)


def sliding_window(
    sizes: Sequence[int],
    shape: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Window:
    """The window over an input of these spatial sizes."""
    require("auto_pad", auto_pad or "NOTSET", AUTO_PADS)
    if len(sizes) != len(shape):
        raise ValueError(
            f"the kernel has {len(shape)} spatial axes, but the input has {len(sizes)}"
        )
    window = explicit_window(shape, strides, dilations, () if auto_pad == "VALID" else pads)
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(sizes, window.spans, window.strides, strict=True)
    totals = (jax.core.max_dim(span - 1 - (size - 1) % stride, 0) for size, span, stride in axes)
    return replace(window, pads=tuple(halves(simplified(total), auto_pad) for total in totals))


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Padding before and after. Only SAME_UPPER puts the odd cell at the end."""
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def check_fits(window: Window, sizes: Sequence[int]) -> None:
    if any(isinstance(size, int) and size < 1 for size in window.output_sizes(sizes)):
        raise ValueError(
            f"its window spans {list(window.spans)}, more than the input's {list(sizes)} with "
            "its padding. Use a larger input"
        )
    for size in window.output_sizes(sizes):
        require_at_least(size, 1)
