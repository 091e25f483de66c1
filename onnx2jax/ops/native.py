"""Running a job on a native kernel, with its twin in plain JAX for wherever that cannot run.

A direct call knows which it needs. Under a transformation the job becomes one primitive, and its
twin and its derivatives are traced only if JAX asks for them.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax.kernels.kernel import Job, Kernel, Pullback
from onnx2jax.kernels.late_choice import Arrays, Forms, Tangents
from onnx2jax.lowering import Context, Tensor
from onnx2jax.ops import dispatch
from onnx2jax.ops.detaching import Detached, Twin, Work, detach
from onnx2jax.support.operands import partly

_MANY_ITEMS = 1 << 20


def natively(
    ctx: Context,
    table: Sequence[Kernel[Job]],
    job: Job,
    *weights: Tensor,
    plain: Twin,
    smooth: Callable[[Work, Work], jax.Array] | None = None,
    transpose: Twin | None = None,
) -> jax.Array:
    """The result of the first native kernel that supports the job, or else of its `plain` twin.

    The derivatives are the twin's, unless the kernel has a `pullback` or one of these is given:

    Args:
        smooth: Computes the same, in a form to differentiate. It gets the work twice, and only the
            first carries the tangents.
        transpose: For a job that is linear in its first array. It is called like the twin, with
            the cotangent in that array's place.
    """
    kernel = native_kernel(ctx, table, job, weights)
    if kernel is None:
        return plain(ctx, job, *weights)
    if ctx.platform == "cpu":
        return dispatch.run(ctx, kernel, job, weights)
    packings = partial(dispatch.packed, ctx, kernel, job, weights)
    work, operands = detach(Work(ctx, job, weights), packings)
    pullback = kernel.pullback if kernel.pullback and kernel.pullback.supports(job) else None

    def native(operands: Arrays) -> Arrays:
        return [work.run(lambda x: dispatch.run(x.ctx, kernel, x.job, x.weights), operands, "cpu")]

    def twin(platform: str | None, operands: Arrays) -> Arrays:
        return [work.run(partial(Work.by, twin=plain), operands, platform, native=False)]

    def transposed(operands: Arrays) -> Arrays:
        assert transpose is not None
        return [work.run(partial(Work.by, twin=transpose), operands)]

    def jvp(primals: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        if transpose:
            return forms(primals), _bilinear(forms, primals, tangents)
        if pullback and all(x is None for x in tangents[pullback.arrays :]):
            return forms(primals), _linearized(forms, work, pullback, primals, tangents)
        fixed, function = work.attached(primals), smooth or (lambda moving, _: moving.by(plain))
        return _pushed(partial(work.run, lambda x: [function(x, fixed)]), primals, tangents)

    def pays(items: int) -> bool:
        return insists or kernel.pays(work.attached(types).job, items)

    insists, types = ctx.options.kernels == "native", [*map(jax.typeof, operands)]
    forms = Forms(
        kernel.name,
        results=jax.eval_shape(native, operands),
        native=native,
        plain=twin,
        jvp=jvp,
        weights=work.weights,
        linear=1 if transpose else 0,
        transpose=transposed if transpose else None,
        pays=pays,
    )
    return forms(operands)[0]


def native_kernel(
    ctx: Context, table: Sequence[Kernel[Job]], job: Job, weights: Sequence[Tensor]
) -> Kernel[Job] | None:
    suited = (x for x in table if ctx.native and x.supports(job))
    if ctx.under_transform and ctx.options.kernels != "native":
        suited = (x for x in suited if x.pays(job, 1) or x.pays(job, _MANY_ITEMS))
    return next((x for x in suited if dispatch.is_held(ctx, x, job, weights)), None)


def _pushed(
    function: Callable[[Arrays], Arrays], primals: Arrays, tangents: Tangents
) -> tuple[Arrays, Arrays]:
    moving = {at: x for at, x in enumerate(tangents) if x is not None}
    given = {at: primals[at] for at in moving}
    results, pushed = jax.jvp(partial(partly, function, primals), [given], [moving])
    return results, pushed


def _bilinear(forms: Forms, primals: Arrays, tangents: Tangents) -> Arrays:
    """The input's tangent goes through the same kernel, and the weight's through the twin."""
    first, *others = tangents
    terms = [] if first is None else [*forms([first, *primals[1:]])]
    if any(x is not None for x in others):
        terms += _pushed(partial(forms.plain, None), primals, [None, *others])[1]
    return [reduce(lax.add, terms)]


def _linearized(
    forms: Forms, work: Detached, pullback: Pullback[Any], primals: Arrays, tangents: Tangents
) -> Arrays:
    """The twin's tangent, as a step whose transpose is the kernel's pullback."""
    count, rest = pullback.arrays, [None] * (len(primals) - pullback.arrays)

    def pushed(platform: str | None, operands: Arrays) -> Arrays:
        given = operands[count:], [*operands[:count], *rest]
        return list(_pushed(partial(forms.plain, platform), *given)[1])

    def pulled(platform: str | None, operands: Arrays) -> Arrays:
        cotangent, first, others = operands[0], operands[1 : 1 + count], operands[1 + count :]
        return list(
            jax.vjp(lambda *x: forms.plain(platform, [*x, *others]), *first)[1]([cotangent])
        )

    def pulled_natively(operands: Arrays) -> Arrays:
        return work.run(lambda x: pullback.run(x.job, operands[0]), operands[1:], "cpu")

    back = Forms(
        f"{forms.name}_pullback",
        results=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in primals[:count]],
        native=pulled_natively,
        plain=pulled,
        jvp=partial(_pushed, partial(pulled, None)),
    )
    linear = Forms(
        f"{forms.name}_tangent",
        results=forms.results,
        native=partial(pushed, "cpu"),
        plain=pushed,
        jvp=partial(_pushed, partial(pushed, None)),
        linear=count,
        transpose=back,
    )
    given = zip(primals, tangents[:count], strict=False)
    return linear([*(jnp.zeros_like(x) if dx is None else dx for x, dx in given), *primals])
