"""The dynamic dimensions of a model's inputs, with the sizes that the user gives them."""

import itertools
import keyword
import re
from collections.abc import Collection, Mapping, Sequence

import jax

from onnx2jax import dtypes
from onnx2jax.errors import InputError
from onnx2jax.ir import ValueSpec
from onnx2jax.ir.dimensions import check_names, dynamic_axes
from onnx2jax.sizes.symbolic.constraints import Constraints
from onnx2jax.sizes.symbolic.formulas import FUNCTIONS, Formula, parse


def dimensions(
    specs: Sequence[ValueSpec], dims: Mapping[str, int | str]
) -> tuple[list[list[int | str]], Constraints]:
    """Each input's axes, as fixed sizes or as keys of the constraints' `sizes`."""
    given = {name: _parsed(name, size) for name, size in dims.items()}
    shapes, sizes, symbols, emptiable = [], {}, dict[str, str](), set()
    for spec in specs:
        is_numeric = spec.dtype is not None and spec.dtype != dtypes.STRING
        if spec.kind != "tensor" or spec.shape is None or not is_numeric:
            raise InputError(
                f"input {spec.name!r} is {spec}, but export needs a numeric tensor of known rank."
            )
        shapes.append(shape := [size or 0 for size in spec.shape])
        for axis in dynamic_axes(spec):
            shape[axis.position] = name = axis.place if axis.place in given else axis.dimension
            new = _identifier(axis.dimension, symbols.values())
            symbol = symbols.setdefault(axis.dimension, new)
            sizes[name] = axis.lookup(given) or Formula.variable(symbol)
            if not axis.lookup(given) and len(shape) > 2 and axis.position:
                emptiable.add(symbol)  # it may be a cache's length
    check_names(specs, "dims", dims)
    return shapes, Constraints(sizes, frozenset(emptiable))


def _parsed(name: str, size: int | str) -> Formula:
    if str(size).startswith("-"):
        raise InputError(f"the size of {name!r} is negative. Leave it out to keep it symbolic.")
    try:
        [parsed] = jax.export.symbolic_shape(str(size))
        return parse(str(parsed))
    except (ValueError, SyntaxError) as error:
        raise InputError(
            f"a dimension must be a size or an expression such as '32*k': {error}"
        ) from error


def _identifier(name: str, taken: Collection[str]) -> str:
    """The name itself if JAX can parse it as a new symbol, and otherwise a numbered one."""
    is_reserved = name in FUNCTIONS or keyword.iskeyword(name) or name in taken
    if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and not is_reserved:
        return name
    numbered = (f"dim_{index}" for index in itertools.count(len(taken)))
    return next(symbol for symbol in numbered if symbol not in taken)
