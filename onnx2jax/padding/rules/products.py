"""Matrix products. Both factors get zeros along a padded axis that is summed over."""

from collections import Counter
from string import ascii_letters
from typing import Any

from onnx2jax.padding.call import Call, rule
from onnx2jax.padding.rules.broadcasting import (
    stretched,
    stretched_by_labels,
    stretched_to,
    stretched_with,
    with_inputs,
)
from onnx2jax.padding.rules.common import broadcasts_to, data_of, no_rule
from onnx2jax.padding.values import (
    Padded,
    Shape,
    broadcast,
    masked,
)
from onnx2jax.sizes.expressions import (
    Dim,
    note_product,
    same,
)


@rule("MatMul", "com.microsoft.FusedMatMul")
def mat_mul(call: Call) -> Any:
    if call["transBatchA"] or call["transBatchB"]:
        raise no_rule(call, "with transBatch")
    call = stretched(call, skip=2)
    shape = product_shape(call["a"], call["b"], call["transA"], call["transB"])
    a, b = factors(call["a"], call["b"], call["transA"], call["transB"])
    return Padded.of(call.run(a=a, b=b)[0], shape)


@rule("Gemm", "com.microsoft.FusedGemm")
def gemm(call: Call) -> Any:
    shape = product_shape(call["a"], call["b"], call["transA"], call["transB"])
    if adds := call["c"] is not None and call["beta"] != 0:
        call, _ = stretched_with(call, shape, "c")
        broadcasts_to(call["c"].shape, shape)
    a, b = factors(call["a"], call["b"], call["transA"], call["transB"])
    return Padded.of(call.run(a=a, b=b, c=call["c"] if adds else None)[0], shape)


@rule("onnx2jax.Dense")
def dense(call: Call) -> Any:
    shape = product_shape(call["x"], call["w"], False, call["transposed"])
    call, common = stretched_with(call, shape, "bias", "residual")
    call = with_inputs(call, {0: stretched_to(call["x"], common[:-1], skip=1)})
    shape = product_shape(call["x"], call["w"], False, call["transposed"])
    shape = broadcast(shape, *(x.shape for x in (call["bias"], call["residual"]) if x is not None))
    # The range that it quantises takes in zero.
    x = masked(call["x"], 0) if call["dynamic"] else call["x"]
    rows = call["x"].shape[:-1]
    return Padded.of(call.sized(rows, rows).run(x=x, residual=call["residual"])[0], shape)


def product_shape(a: Any, b: Any, a_turned: Any = False, b_turned: Any = False) -> Shape:
    """That of `a @ b`."""
    left, right = inner_axes(a, b, a_turned, b_turned)
    inner = same(a.shape[left], b.shape[right])
    rows, columns = ([x.shape[-3 - at]] if x.ndim > 1 else [] for x, at in ((a, left), (b, right)))
    shape = *broadcast(a.shape[:-2], b.shape[:-2]), *rows, *columns
    note_product(*shape, inner)
    return shape


def factors(a: Any, b: Any, a_turned: Any = False, b_turned: Any = False) -> tuple[Any, Any]:
    """The operands of `a @ b`, ready to multiply."""
    left, right = inner_axes(a, b, a_turned, b_turned)
    return masked(a, 0, [left]), masked(b, 0, [right])


def inner_axes(a: Any, b: Any, a_turned: Any, b_turned: Any) -> tuple[int, int]:
    """Those that `a @ b` sums over, counted from the end."""
    return -2 if a_turned and a.ndim > 1 else -1, -1 if b_turned or b.ndim == 1 else -2


@rule("Einsum")
def einsum(call: Call) -> Any:
    terms, result = _spelled_out(call["equation"], [x.ndim for x in call.inputs])
    call, sizes = stretched_by_labels(call, dict(enumerate(terms))), dict[str, Dim]()
    for term, x in zip(terms, call.inputs, strict=True):
        for letter, size in zip(term, x.shape, strict=True):
            same(size, x.shape[term.index(letter)])
            [sizes[letter]] = broadcast([sizes.get(letter, 1)], [size])
    note_product(*sizes.values())
    operands = []
    for term, x in zip(terms, call.inputs, strict=True):
        summed = [axis for axis, letter in enumerate(term) if letter not in result]
        x = masked(x, 0, summed)
        operands.append(data_of(x))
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
