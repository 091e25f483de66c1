"""Exporting a model to StableHLO through `jax.export`, with its dimensions kept symbolic."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from onnx2jax import dtypes
from onnx2jax.errors import DynamicShapeError, InputError, OperatorError
from onnx2jax.ir import ValueSpec
from onnx2jax.ir.feeds import suggestion
from onnx2jax.passes.tune import late_errors

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_FUNCTIONS = ("min", "max", "mod", "floordiv")  # in the syntax of symbolic shapes


def export(
    function: Callable[..., Any],
    specs: Sequence[ValueSpec],
    dims: Mapping[str, int | str],
    platforms: Sequence[str] | None,
    extra: Sequence[jax.ShapeDtypeStruct],
) -> jax.export.Exported:
    """`function` of one array for each spec, and then of `extra`."""
    platforms = [platforms] if isinstance(platforms, str) else platforms
    if platforms is not None and not (platforms and set(platforms) <= set(_PLATFORMS)):
        raise InputError(f"platforms must be among {_PLATFORMS}, but they are {platforms}.")
    platforms = platforms and list(dict.fromkeys(platforms))
    if negative := [name for name, size in dims.items() if str(size).startswith("-")]:
        raise InputError(
            f"the size of {negative[0]!r} is negative. Leave it out to keep it symbolic."
        )
    shapes = _shapes(specs, dims)
    limits: set[str] = set()
    while True:
        try:
            structs = _structs(specs, shapes, sorted(limits))
            with late_errors.forbidden():
                return jax.export.export(jax.jit(function), platforms=platforms)(*structs, *extra)
        except (OperatorError, DynamicShapeError) as error:
            # A table of N positions cut to a length has min(length, N) rows. Stating that the
            # length is at most N settles that, and the artefact then checks it in each call.
            pairs = re.findall(r"min\((\w+), (\d+)\)", str(error))
            pairs += [pair[::-1] for pair in re.findall(r"min\((\d+), (\w+)\)", str(error))]
            found = {f"{name} <= {most}" for name, most in pairs}
            if found <= limits:
                raise _with_remedy(error, shapes) from error
            limits |= found


def _shapes(specs: Sequence[ValueSpec], dims: Mapping[str, int | str]) -> list[list[str]]:
    """Each axis in the syntax of `jax.export.symbolic_shape`."""
    symbols: dict[str, str] = {}
    names: list[str] = []
    shapes = []
    for spec in specs:
        if spec.kind != "tensor" or spec.shape is None or spec.dtype in (None, dtypes.STRING):
            raise InputError(
                f"input {spec.name!r} is {spec}, but export needs a numeric tensor of known rank."
            )
        shape = []
        for axis, size in enumerate(spec.shape):
            if not isinstance(size, int):
                place = f"{spec.name}:{axis}"
                name = size or place
                names += [name, place]
                symbol = symbols.setdefault(name, _identifier(name, symbols.values()))
                size = dims.get(place, dims.get(name, symbol))
            shape.append(str(size))
        shapes.append(shape)
    if unknown := [name for name in dims if name not in names]:
        raise InputError(
            f"unknown dimension {unknown[0]!r}.{suggestion(unknown[0], names)} The dynamic "
            f"dimensions are {list(symbols)}."
        )
    return shapes


def _identifier(name: str, taken: Collection[str]) -> str:
    """The name itself if JAX can parse it as a new symbol, and otherwise a numbered one."""
    usable = re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and name not in _FUNCTIONS
    if usable and name not in taken:
        return name
    numbered = (f"dim_{index}" for index in itertools.count(len(taken)))
    return next(symbol for symbol in numbered if symbol not in taken)


def _structs(
    specs: Sequence[ValueSpec], shapes: list[list[str]], constraints: Sequence[str]
) -> list[jax.ShapeDtypeStruct]:
    scope = jax.export.SymbolicScope(constraints)
    try:
        parsed = [jax.export.symbolic_shape(",".join(shape), scope=scope) for shape in shapes]
    except (ValueError, SyntaxError) as error:
        raise InputError(
            f"a dimension must be a size or an expression such as '32*k': {error}"
        ) from error
    types = (dtypes.canonical(spec.dtype or "") for spec in specs)
    return list(map(jax.ShapeDtypeStruct, parsed, types))


def _with_remedy(error: Exception, shapes: list[list[str]]) -> Exception:
    symbols = sorted({size for shape in shapes for size in shape if not size.isdecimal()})
    if not symbols:
        return error
    return type(error)(
        f"{error}\nThe export keeps {', '.join(symbols)} symbolic. Fix those that the model "
        "computes with to a size, or to a multiple such as '32*k', through `dims` or --dim."
    )
