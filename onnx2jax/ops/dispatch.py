"""Choosing a kernel from a table, packing its weight and running it."""

from collections.abc import Sequence

import jax

from onnx2jax.kernels.kernel import Job, Kernel
from onnx2jax.lowering import Context, Tensor, Weight


def run_kernel(ctx: Context, table: Sequence[Kernel[Job]], job: Job, *weight: Tensor) -> jax.Array:
    """Where the platform is open, both choices are traced, and lowering keeps one."""

    def packed(kernel: Kernel[Job]) -> list[Tensor]:
        how = kernel.packs(job)
        return [ctx.derived(how.recipe, w, **how.options) if how else w for w in weight]

    def is_at_hand(kernel: Kernel[Job]) -> bool:
        """A frozen model has only the packings that its example inputs took."""
        held = ctx.held
        return held is None or all(w in held for w in packed(kernel) if isinstance(w, Weight))

    def choose(platform: str) -> Kernel[Job]:
        offered = (kernel for kernel in table if kernel.runs_on in (platform, "all"))
        suited = [kernel for kernel in offered if kernel.supports(job)]
        return next(filter(is_at_hand, suited), suited[0])

    def run(kernel: Kernel[Job]) -> jax.Array:
        arrays = list(map(ctx.array, packed(kernel)))
        with jax.named_scope(f"method={kernel.name}"):  # for the profiler
            return kernel.run(job, *arrays)

    on_cpu, elsewhere = choose("cpu"), choose("accelerators")
    if on_cpu is elsewhere:
        return run(on_cpu)
    return ctx.by_platform(cpu=lambda: run(on_cpu), other=lambda: run(elsewhere))
