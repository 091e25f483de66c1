"""What all generation with one model shares, whatever its params."""

from weakref import WeakKeyDictionary, ref

import jax

from onnx2jax.generation.interface import Interface
from onnx2jax.generation.jobs import Job
from onnx2jax.generation.steps import Form, Kind, Row, Step
from onnx2jax.generation.variants import Variants
from onnx2jax.ir import Module
from onnx2jax.runtime.cache import CompileCache
from onnx2jax.runtime.runner import Runner
from onnx2jax.runtime.target import Target
from onnx2jax.runtime.weight_cache import WeightSource


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.interface = Interface.of(runner.module)
        self._runner = ref(runner)  # which is what keeps the engine alive
        self._steps: dict[tuple[Kind, Module], Step] = {}
        self._variants = CompileCache[Variants](runner.module.options.cache_size)

    @staticmethod
    def of(runner: Runner) -> "Engine":
        return _ENGINES.get(runner) or _ENGINES.setdefault(runner, Engine(runner))

    def job(
        self,
        kind: Kind,
        form: Form,
        rows: Row,
        source: int | None,
        weights: WeightSource,
        target: Target,
    ) -> Job:
        runner = self._runner()
        assert runner is not None
        module = runner.optimized_for(weights, self.interface.inputs)
        step = self._steps.get((kind, module)) or Step(kind, self.interface, module)
        step = self._steps.setdefault((kind, module), step)
        shapes = tuple((x.shape[1:], x.dtype) for x in jax.tree.leaves(rows))
        key = step, form, target, shapes
        variants = self._variants.get(key, lambda: Variants(_obstacle(runner, module)))
        return Job(runner, step, variants, form, rows, source, weights, target)


def _obstacle(runner: Runner, module: Module) -> str | None:
    if runner.patches:
        return "a patch must see its tensor at the true lengths"
    return "the model draws random numbers" if module.is_random else None


_ENGINES: WeakKeyDictionary[Runner, Engine] = WeakKeyDictionary()
