"""A command's inputs: those that the user gives, and made-up ones for the rest."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx2jax import dtypes
from onnx2jax.cli.console import note
from onnx2jax.cli.input_files import read_inputs
from onnx2jax.dtypes import DType
from onnx2jax.errors import InputError
from onnx2jax.ir import ValueSpec
from onnx2jax.ir.dimensions import Axis, check_names, dynamic_axes
from onnx2jax.ir.examples import ExampleSizes, MakeArray, example_input
from onnx2jax.reading.loading import ModelFile


class ChosenSizes(NamedTuple):
    #: By the file's name, or by INPUT:AXIS for an axis that has none or was named so.
    sizes: dict[str, int]
    #: Those that neither --dim nor a given input decides.
    assumed: list[str]

    def size_of(self, axis: Axis) -> int:
        return self.sizes.get(axis.place, self.sizes[axis.dimension])

    def assumptions(self) -> str:
        return ", ".join(f"{name}={self.sizes[name]}" for name in self.assumed)


def actual_inputs(file: ModelFile, args: argparse.Namespace) -> dict[str, Any]:
    rng = np.random.default_rng(args.seed)

    def draw(shape: tuple[int, ...], dtype: DType) -> Any:
        if dtypes.is_float(dtype):
            return np.asarray(rng.random(shape, np.float32), dtype)
        return np.ones(shape, dtype)

    feeds, dimensions = completed_inputs(file, args, draw)
    for spec in file.required:
        if spec.name not in feeds:
            raise InputError(
                f"cannot make up input {spec.name!r}, which is {spec}. Give it with --input "
                "or --value."
            )
    if dimensions.assumed:
        note(f"assuming {dimensions.assumptions()}; choose with --dim")
    return feeds


def completed_inputs(
    file: ModelFile, args: argparse.Namespace, make: MakeArray
) -> tuple[dict[str, Any], ChosenSizes]:
    """An input that is not given and cannot be made up is left out."""
    given, feeds = read_inputs(file, args), {}
    specs = [x for x in file.inputs if x.name in file.graph.inputs or x.name in given]
    dimensions = _choose_dimensions(specs, given, dict(args.dim))
    for spec in specs:
        if spec.name in given:
            feeds[spec.name] = given[spec.name]
        elif (example := example_input(spec, dimensions.size_of, make)) is not None:
            feeds[spec.name] = example
    return feeds, dimensions


def _choose_dimensions(
    specs: Sequence[ValueSpec], given: Mapping[str, Any], chosen: Mapping[str, int]
) -> ChosenSizes:
    check_names(specs, "--dim", chosen)
    axes, sizes, assumed = dynamic_axes(*specs), dict(chosen), []
    for axis in axes:
        if hasattr(value := given.get(axis.spec.name, ()), "shape"):
            size = value.shape[axis.position]
            if (asked := axis.lookup(chosen)) not in (None, size):
                raise InputError(
                    f"--dim sets {axis.dimension!r} to {asked}, but in input {axis.spec.name!r} "
                    f"it is {size}."
                )
            sizes.setdefault(axis.dimension, size)
    for axis in axes:
        if (asked := axis.lookup(chosen)) is not None:
            sizes.setdefault(axis.dimension, asked)
    for axis in axes:
        if axis.spec.name not in given and axis.dimension not in sizes:
            sizes[axis.dimension] = ExampleSizes().of(axis)
            assumed.append(axis.dimension)
    return ChosenSizes(sizes, assumed)
