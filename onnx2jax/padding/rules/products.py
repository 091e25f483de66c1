"""Matrix products. Both factors get zeros along a padded axis that is summed over."""

from collections import Counter
from string import ascii_letters
from typing import Any

from onnx2jax.padding.call import Call, fixed_along, rule
from onnx2jax.padding.sizes import Dim, NoRule, same
from onnx2jax.padding.values import (
    Padded,
    Shape,
    broadcast,
    fitted,
    masked,
    replaced,
    same_shape,
    varying_sizes,
)


@rule("MatMul", "com.microsoft.FusedMatMul")
def mat_mul(call: Call) -> Any:
    if call["transBatchA"] or call["transBatchB"]:
        raise NoRule("has no rule for padding with transBatch", varying_sizes(call.inputs))
    a, b, shape = factors(call["a"], call["b"], call["transA"], call["transB"])
    return Padded.of(call.run(a=a, b=b)[0], shape)


@rule("Gemm", "com.microsoft.FusedGemm")
def gemm(call: Call) -> Any:
    a, b, shape = factors(call["a"], call["b"], call["transA"], call["transB"])
    c = call["c"] if call["beta"] != 0 else None
    if c is not None:
        shape = same_shape(shape, broadcast(shape, c.shape))
        a, b, shape = factors(a, b, call["transA"], call["transB"])
    return Padded.of(call.run(a=a, b=b, c=fitted(c, shape))[0], shape)


@rule("onnx2jax.Dense")
def dense(call: Call) -> Any:
    x, w, shape = factors(call["x"], call["w"], False, call["transposed"])
    x = masked(x, 0) if call["dynamic"] else x  # the range that it quantises takes in zero
    if (residual := call["residual"]) is None:
        return Padded.of(call.run(x=x, w=w)[0], shape)
    shape = broadcast(shape, residual.shape)
    x = fitted(x, (*shape[:-1], x.shape[-1]))
    return Padded.of(call.run(x=x, w=w, residual=fitted(residual, shape))[0], shape)


@rule("MatMulInteger", "QLinearMatMul", "com.microsoft.MatMulIntegerToFloat")
@rule("com.microsoft.DynamicQuantizeMatMul", "com.microsoft.QGemm")
def quantized(call: Call) -> Any:
    """A code of zero is no real zero, so the axis that is summed over must be fixed."""
    a = fixed_along(call["a"], [-2 if call["transA"] else -1])
    a, b, shape = factors(a, call["b"], call["transA"], call["transB"])
    a = masked(a, 0) if call.node.op_type == "DynamicQuantizeMatMul" else a
    return Padded.of(call.run(a=a, b=b)[0], shape)


def factors(a: Any, b: Any, a_turned: Any = False, b_turned: Any = False) -> tuple[Any, Any, Shape]:
    """The operands of `a @ b`, ready to multiply, and the shape of their product."""
    left, right = -2 if a_turned and a.ndim > 1 else -1, -1 if b_turned or b.ndim == 1 else -2
    inner, batch = same(a.shape[left], b.shape[right]), broadcast(a.shape[:-2], b.shape[:-2])

    def ready(x: Any, axis: int) -> Any:
        shape = (*batch, *replaced(x.shape, x.ndim + axis, inner)[-2:])
        return masked(fitted(x, shape), 0, [axis])

    a, b = ready(a, left), ready(b, right)
    rows, columns = ([x.shape[-3 - at]] if x.ndim > 1 else [] for x, at in ((a, left), (b, right)))
    return a, b, (*batch, *rows, *columns)


@rule("Einsum")
def einsum(call: Call) -> Any:
    terms, result = _spelled_out(call["equation"], [x.ndim for x in call.inputs])
    sizes: dict[str, Dim] = {}
    for term, x in zip(terms, call.inputs, strict=True):
        for letter, size in zip(term, x.shape, strict=True):
            same(size, x.shape[term.index(letter)])
            [sizes[letter]] = broadcast([sizes.get(letter, 1)], [size])
    operands = []
    for term, x in zip(terms, call.inputs, strict=True):
        summed = [axis for axis, letter in enumerate(term) if letter not in result]
        x = masked(fitted(x, [sizes[letter] for letter in term]), 0, summed)
        operands.append(x.data if isinstance(x, Padded) else x)
    return Padded.of(call.run_on(operands)[0], [sizes[letter] for letter in result])


def _spelled_out(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """A letter for every axis of each operand, and of the result."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(counts)]
    if not arrow:
        once = (letter for letter, n in Counter(given).items() if n == 1 and letter.isalpha())
        result = "..." + "".join(sorted(once))
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, counts, strict=True)]
    return terms, result.replace("...", spare)
