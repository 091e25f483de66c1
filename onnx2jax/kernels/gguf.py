"""Decoding one block of GGUF weights. Each decoder takes the block's fields as byte vectors."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# GGUF doubles the e2m1 values, to make them whole, and halves their scales.
_DOUBLED_E2M1 = np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).ravel()


@dataclass(frozen=True)
class Format:
    elements: int
    field_sizes: tuple[int, ...]
    decoder: Callable[..., Array]

    @property
    def size(self) -> int:
        return sum(self.field_sizes)

    def decode(self, block: Array) -> Array:
        return self.decoder(*jnp.split(block, np.cumsum(self.field_sizes[:-1])))


FORMATS: dict[str, Format] = {}


def _format(elements: int, *field_sizes: int) -> Callable[[Callable[..., Array]], Format]:
    def register(decoder: Callable[..., Array]) -> Format:
        name = decoder.__name__.lstrip("_")
        return FORMATS.setdefault(name, Format(elements, field_sizes, decoder))

    return register


def _half(field: Array) -> Array:
    return field.view(np.float16).astype(np.float32)


def _planes(field: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes gives its lowest `bits` bits first, then the next lowest, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.int32)[:, None]
    return ((field.astype(np.int32).reshape(-1, 1, run) >> shifts) % (1 << bits)).ravel()


def _lookup(table: np.typing.ArrayLike, codes: Array) -> Array:
    return jnp.asarray(np.asarray(table, np.float32))[codes]


def _scaled(codes: Array, scales: Array, offsets: Array | None = None) -> Array:
    """The codes in as many equal runs as there are scales."""
    values = codes.reshape(len(scales), -1) * scales[:, None]
    return (values if offsets is None else values + offsets[:, None]).ravel()


def _five_bits(low: Array, high: Array) -> Array:
    return _planes(low, 4, 16) + 16 * _planes(high, 1, 1)


def _six_bit_affine(codes: Array, scale: Array, minimum: Array, factors: Array) -> Array:
    """Eight scales and eight minima of six bits each lie in twelve bytes."""
    first, rest = factors[:8].reshape(2, 4), _planes(factors[8:], 4, 4).reshape(2, 4)
    scales, minima = jnp.concatenate([first % 64, rest + 16 * (first >> 6)], axis=1)
    return _scaled(codes, _half(scale) * scales, -_half(minimum) * minima)


@_format(128, 2, 16)
def _q1_0(scale: Array, signs: Array) -> Array:
    return _half(scale) * (2 * _planes(signs, 1, 1) - 1)


@_format(64, 2, 16)
def _q2_0(scale: Array, codes: Array) -> Array:
    return _half(scale) * (_planes(codes, 2, 1) - 1)


@_format(32, 2, 16)
def _q4_0(scale: Array, codes: Array) -> Array:
    return _half(scale) * (_planes(codes, 4, 16) - 8)


@_format(32, 2, 2, 16)
def _q4_1(scale: Array, offset: Array, codes: Array) -> Array:
    return _half(scale) * _planes(codes, 4, 16) + _half(offset)


@_format(32, 2, 4, 16)
def _q5_0(scale: Array, high: Array, low: Array) -> Array:
    return _half(scale) * (_five_bits(low, high) - 16)


@_format(32, 2, 2, 4, 16)
def _q5_1(scale: Array, offset: Array, high: Array, low: Array) -> Array:
    return _half(scale) * _five_bits(low, high) + _half(offset)


@_format(32, 2, 32)
def _q8_0(scale: Array, codes: Array) -> Array:
    return _half(scale) * codes.view(np.int8)


@_format(32, 2, 2, 32)
def _q8_1(scale: Array, total: Array, codes: Array) -> Array:
    return _half(scale) * codes.view(np.int8)


@_format(256, 16, 64, 2, 2)
def _q2_k(factors: Array, codes: Array, scale: Array, minimum: Array) -> Array:
    scales, minima = _half(scale) * (factors % 16), _half(minimum) * (factors >> 4)
    return _scaled(_planes(codes, 2, 32), scales, -minima)


@_format(256, 32, 64, 8, 4, 2)
def _q3_k(high: Array, low: Array, factors_low: Array, factors_high: Array, scale: Array) -> Array:
    factors = _planes(factors_low, 4, 8) + 16 * _planes(factors_high, 2, 4) - 32
    return _scaled(_planes(low, 2, 32) + 4 * _planes(high, 1, 32) - 4, _half(scale) * factors)


@_format(256, 2, 2, 12, 128)
def _q4_k(scale: Array, minimum: Array, factors: Array, codes: Array) -> Array:
    return _six_bit_affine(_planes(codes, 4, 32), scale, minimum, factors)


@_format(256, 2, 2, 12, 32, 128)
def _q5_k(scale: Array, minimum: Array, factors: Array, high: Array, low: Array) -> Array:
    return _six_bit_affine(_planes(low, 4, 32) + 16 * _planes(high, 1, 32), scale, minimum, factors)


@_format(256, 128, 64, 16, 2)
def _q6_k(low: Array, high: Array, factors: Array, scale: Array) -> Array:
    codes = _planes(low, 4, 64) + 16 * _planes(high, 2, 32) - 32
    return _scaled(codes, _half(scale) * factors.view(np.int8))


@_format(256, 4, 256, 32)
def _q8_k(scale: Array, codes: Array, totals: Array) -> Array:
    return scale.view(np.float32) * codes.view(np.int8)


@_format(32, 2, 16)
def _iq4_nl(scale: Array, codes: Array) -> Array:
    return _half(scale) * _lookup(_NONLINEAR, _planes(codes, 4, 16))


@_format(256, 2, 2, 4, 128)
def _iq4_xs(scale: Array, factors_high: Array, factors_low: Array, codes: Array) -> Array:
    factors = _planes(factors_low, 4, 1) + 16 * _planes(factors_high, 2, 1) - 32
    return _scaled(_lookup(_NONLINEAR, _planes(codes, 4, 16)), _half(scale) * factors)


@_format(256, 32, 16, 4, 2)
def _tq1_0(long: Array, short: Array, rest: Array, scale: Array) -> Array:
    def trits(field: Array, count: int) -> Array:
        # A byte is a fraction of 256, whose digits in base 3 are the codes.
        fractions = jnp.outer(3 ** np.arange(count, dtype=np.int32), field) % 256
        return (3 * fractions >> 8).ravel()

    return _half(scale) * (jnp.concatenate([trits(long, 5), trits(short, 5), trits(rest, 4)]) - 1)


@_format(256, 64, 2)
def _tq2_0(codes: Array, scale: Array) -> Array:
    return _half(scale) * (_planes(codes, 2, 32) - 1)


@_format(32, 1, 16)
def _mxfp4(exponent: Array, codes: Array) -> Array:
    scale = _lookup(np.exp2(np.arange(-128.0, 128)), exponent)
    return scale * _lookup(_DOUBLED_E2M1, _planes(codes, 4, 16))


@_format(64, 4, 32)
def _nvfp4(scales: Array, codes: Array) -> Array:
    # The scales are e4m3 without a sign, and NaN counts as zero.
    real = jnp.nan_to_num((scales % 128).view(jnp.float8_e4m3fn).astype(np.float32))
    return _scaled(_lookup(_DOUBLED_E2M1, _planes(codes, 4, 8)), real / 2)
