"""Choosing a kernel from a table, packing its weight and running it."""

from collections.abc import Sequence

import jax
from jax import lax

from onnx2jax.kernels.kernel import Job, Kernel
from onnx2jax.kernels.kinks import straight_through
from onnx2jax.lowering import Context, Tensor, Weight


def run_kernel(ctx: Context, table: Sequence[Kernel[Job]], job: Job, *weights: Tensor) -> jax.Array:
    """Where the platform is open, both choices are traced, and lowering keeps one."""

    def choose(*platforms: str) -> Kernel[Job]:
        offered = (kernel for kernel in table if kernel.runs_on in (*platforms, "all"))
        suited = [kernel for kernel in offered if kernel.supports(job)]
        return next((x for x in suited if is_held(ctx, x, job, weights)), suited[0])

    if ctx.platform == "gpu":
        return run(ctx, choose("gpu", "accelerators"), job, weights)
    on_cpu, elsewhere = choose("cpu"), choose("accelerators")
    if on_cpu is elsewhere:
        return run(ctx, on_cpu, job, weights)
    return ctx.by_platform(
        cpu=lambda: run(ctx, on_cpu, job, weights),
        other=lambda: run(ctx, elsewhere, job, weights),
    )


def by_cudnn(ctx: Context, table: Sequence[Kernel[Job]], job: Job, twin: jax.Array) -> jax.Array:
    """On an NVIDIA GPU, the result of the first kernel that supports the job. Else it is `twin`."""
    allowed = ctx.cudnn and ctx.options.kernels != "xla"
    kernel = next((kernel for kernel in table if allowed and kernel.supports(job)), None)
    if kernel is None:
        return twin

    def fused() -> jax.Array:
        return straight_through(twin, run(ctx, kernel, job, ()).astype(twin.dtype))

    if not ctx.under_transform:
        return fused()
    chosen: jax.Array = lax.platform_dependent(cuda=fused, default=lambda: twin)
    return chosen


def packed(
    ctx: Context, kernel: Kernel[Job], job: Job, weights: Sequence[Tensor]
) -> Sequence[Tensor]:
    how = kernel.packs(job)
    return [ctx.derived(how.recipe, *weights, **how.options)] if how else weights


def is_held(ctx: Context, kernel: Kernel[Job], job: Job, weights: Sequence[Tensor]) -> bool:
    """A frozen model has only the packings that its example inputs took."""
    return ctx.supply.held is None or is_at_hand(ctx, kernel, job, weights)


def is_at_hand(ctx: Context, kernel: Kernel[Job], job: Job, weights: Sequence[Tensor]) -> bool:
    """Whether the kernel's packing comes ready, as far as it is made of weights."""
    if not (weights and all(isinstance(w, Weight) for w in weights)):
        return True
    ready = packed(ctx, kernel, job, weights)
    return all(isinstance(w, Weight) and ctx.supply.is_at_hand(w) for w in ready)


def run(ctx: Context, kernel: Kernel[Job], job: Job, weights: Sequence[Tensor]) -> jax.Array:
    arrays = list(map(ctx.array, packed(ctx, kernel, job, weights)))
    with jax.named_scope(f"method={kernel.name}"):  # for the profiler
        return kernel.run(job, *arrays)
