"""Whether a value of ours agrees with another runtime's, and by how much it does not."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.reading.loading import ModelFile

_RTOL = 1e-3
_LEAST_SCALE = 1e-3  # onnxruntime's Sigmoid is off by 1e-7, however small its result


@dataclass(frozen=True)
class Tolerance:
    """Floats agree if |ours - theirs| <= atol + rtol * |theirs|. None chooses for each tensor."""

    rtol: float | None = None
    atol: float | None = None
    #: The machine epsilon of the model's weights, whose rounding shows in wider outputs too.
    epsilon: float = 0.0

    @staticmethod
    def for_model(file: ModelFile, rtol: float | None, atol: float | None) -> "Tolerance":
        kinds = {x.dtype for x in file.constants.values() if x.dtype.itemsize == 2 and x.size > 1}
        epsilons = (float(jnp.finfo(dtype).eps) for dtype in kinds if dtypes.is_float(dtype))
        return Tolerance(rtol, atol, max(epsilons, default=0.0))

    def allowed(self, magnitudes: NDArray, dtype: dtypes.DType) -> NDArray:
        epsilon = max(self.epsilon, float(jnp.finfo(dtype).eps))
        rtol = max(_RTOL, 4 * epsilon) if self.rtol is None else self.rtol
        if self.atol is not None or not magnitudes.size:
            return (self.atol or 0) + rtol * magnitudes
        # A sum that cancels keeps the rounding error of its terms, so the tensor's scale counts.
        # Its largest value would be too lax a scale: a few coordinates may stand among scores.
        scale = max(float(np.median(magnitudes)), min(magnitudes.max(), 1), _LEAST_SCALE)
        return rtol * (scale + magnitudes)


@dataclass(frozen=True)
class Agreement:
    elements: int = 0
    differing: int = 0
    #: The largest absolute difference between finite numbers.
    max_error: float = 0.0
    #: Elements that are NaN in both. They agree, but show little.
    shared_nans: int = 0
    #: None if the values agree.
    difference: str | None = None


def compare(ours: Any, theirs: Any, tolerance: Tolerance) -> Agreement:
    """Of two tensors, sequences, maps or empty optionals."""
    if _form(ours) != _form(theirs):
        return Agreement(difference=f"it is {_form(ours)}, not {_form(theirs)}")
    if theirs is None:
        return Agreement()
    if isinstance(theirs, list):
        pairs = enumerate(zip(ours, theirs, strict=True))
        return _combined({f"item {index}": compare(*pair, tolerance) for index, pair in pairs})
    if isinstance(theirs, Mapping):
        if missing := [key for key in theirs if key not in ours]:
            return Agreement(difference=f"it lacks the key {missing[0]!r}")
        # Values are plain Python numbers in one runtime or both, so they have no dtype to compare.
        values = (np.array([np.asarray(x[key]).item() for key in theirs]) for x in (ours, theirs))
        return _tensors(next(values), next(values), tolerance)
    return _tensors(np.asarray(ours), np.asarray(theirs), tolerance)


def _form(value: Any) -> str:
    if isinstance(value, list | Mapping):
        return f"a {'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return "an empty optional" if value is None else f"a tensor of shape {np.shape(value)}"


def _combined(parts: Mapping[str, Agreement]) -> Agreement:
    differences = (f"in {name}, {x.difference}" for name, x in parts.items() if x.difference)
    return Agreement(
        sum(part.elements for part in parts.values()),
        sum(part.differing for part in parts.values()),
        max((part.max_error for part in parts.values()), default=0.0),
        sum(part.shared_nans for part in parts.values()),
        next(differences, None),
    )


def _tensors(ours: NDArray, theirs: NDArray, tolerance: Tolerance) -> Agreement:
    if ours.dtype.name.startswith("float8") and theirs.dtype == np.uint8:
        theirs = theirs.view(ours.dtype)  # onnxruntime gives the bits
    if ours.dtype.kind in "OU" and theirs.dtype.kind in "OU":
        return _counted(ours, theirs, ours.astype(object) != theirs.astype(object), Agreement())
    if ours.dtype != theirs.dtype:
        return Agreement(difference=f"it is {ours.dtype}, not {theirs.dtype}")
    wide = np.complex128 if ours.dtype.kind == "c" else np.float64
    a, b = ours.astype(wide).ravel(), theirs.astype(wide).ravel()
    finite, nans = np.isfinite(a) & np.isfinite(b), np.isnan(a) & np.isnan(b)
    with np.errstate(over="ignore"):
        errors = np.abs(a[finite] - b[finite])
    differs = (ours != theirs).ravel() & ~nans
    if dtypes.is_float(ours.dtype) or ours.dtype.kind == "c":
        differs[finite] = errors > tolerance.allowed(np.abs(b[finite]), ours.dtype)
    found = Agreement(max_error=float(errors.max(initial=0)), shared_nans=int(nans.sum()))
    return _counted(ours, theirs, differs, found)


def _counted(ours: NDArray, theirs: NDArray, differs: NDArray, found: Agreement) -> Agreement:
    found = replace(found, elements=ours.size, differing=int(np.sum(differs)))
    if not found.differing:
        return found
    first = int(np.argmax(differs))
    index = [int(position) for position in np.unravel_index(first, ours.shape)]
    a, b = (
        repr(x) if isinstance(x, str) else str(x) for x in (ours.flat[first], theirs.flat[first])
    )
    share = f"{found.differing} of {ours.size} elements differ"
    return replace(found, difference=f"{share}; at {index} it is {a}, not {b}")
