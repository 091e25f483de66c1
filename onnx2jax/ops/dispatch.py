"""Choosing a kernel from a table, packing its weight and running it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
from jax import lax

from onnx2jax.kernels.kernel import Job, Kernel
from onnx2jax.kernels.kinks import straight_through
from onnx2jax.lowering import Context, Tensor, Weight


def run_kernel(ctx: Context, table: Sequence[Kernel[Job]], job: Job, *weights: Tensor) -> jax.Array:
    """Where the platform is open, both choices are traced, and lowering keeps one."""

    def is_at_hand(kernel: Kernel[Job]) -> bool:
        """A frozen model has only the packings that its example inputs took."""
        if ctx.held is None:
            return True
        return all(
            w in ctx.held for w in _packed(ctx, kernel, job, weights) if isinstance(w, Weight)
        )

    def choose(*platforms: str) -> Kernel[Job]:
        offered = (kernel for kernel in table if kernel.runs_on in (*platforms, "all"))
        suited = [kernel for kernel in offered if kernel.supports(job)]
        return next(filter(is_at_hand, suited), suited[0])

    if ctx.platform == "gpu":
        return _run(ctx, choose("gpu", "accelerators"), job, weights)
    on_cpu, elsewhere = choose("cpu"), choose("accelerators")
    if on_cpu is elsewhere:
        return _run(ctx, on_cpu, job, weights)
    return ctx.by_platform(
        cpu=lambda: _run(ctx, on_cpu, job, weights),
        other=lambda: _run(ctx, elsewhere, job, weights),
    )


def natively(
    ctx: Context,
    table: Sequence[Kernel[Job]],
    job: Job,
    *weights: Tensor,
    plain: Callable[[Context], jax.Array],
) -> jax.Array:
    """The result of the first native kernel that supports the job, or else of its `plain` twin."""
    kernel = next((kernel for kernel in table if ctx.native and kernel.supports(job)), None)
    if kernel is None:
        return plain(ctx)
    if ctx.platform == "cpu":
        return _run(ctx, kernel, job, weights)
    # XLA drops the twin, unless a derivative needs it or the program is for another platform.
    twin = plain(replace(ctx, native=False))
    return ctx.by_platform(
        cpu=lambda: straight_through(twin, _run(ctx, kernel, job, weights)), other=lambda: twin
    )


def by_cudnn(ctx: Context, table: Sequence[Kernel[Job]], job: Job, twin: jax.Array) -> jax.Array:
    """On an NVIDIA GPU, the result of the first kernel that supports the job. Else it is `twin`."""
    allowed = ctx.cudnn and ctx.options.kernels != "xla"
    kernel = next((kernel for kernel in table if allowed and kernel.supports(job)), None)
    if kernel is None:
        return twin

    def fused() -> jax.Array:
        return straight_through(twin, _run(ctx, kernel, job, ()).astype(twin.dtype))

    return fused() if ctx.platform else lax.platform_dependent(cuda=fused, default=lambda: twin)


def _packed(
    ctx: Context, kernel: Kernel[Job], job: Job, weights: Sequence[Tensor]
) -> Sequence[Tensor]:
    how = kernel.packs(job)
    return [ctx.derived(how.recipe, *weights, **how.options)] if how else weights


def _run(ctx: Context, kernel: Kernel[Job], job: Job, weights: Sequence[Tensor]) -> jax.Array:
    arrays = list(map(ctx.array, _packed(ctx, kernel, job, weights)))
    with jax.named_scope(f"method={kernel.name}"):  # for the profiler
        return kernel.run(job, *arrays)
