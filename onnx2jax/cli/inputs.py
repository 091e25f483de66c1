"""A command's inputs: those that the user gives, and made-up ones for the rest."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx2jax import dtypes
from onnx2jax.cli.console import note
from onnx2jax.cli.dimensions import Dimensions, choose_dimensions
from onnx2jax.cli.given import given_inputs
from onnx2jax.dtypes import DType
from onnx2jax.errors import InputError
from onnx2jax.ir import ValueSpec
from onnx2jax.reading.loading import ModelFile

_SEQUENCE_LENGTH = 2


def actual_inputs(file: ModelFile, args: argparse.Namespace) -> dict[str, Any]:
    rng = np.random.default_rng(args.seed)

    def draw(shape: tuple[int, ...], dtype: DType) -> Any:
        if dtypes.is_float(dtype):
            return np.asarray(rng.random(shape, np.float32), dtype)
        return np.ones(shape, dtype)  # valid as an id, a mask, a length or a count

    feeds, dimensions = completed_inputs(file, args, draw)
    for spec in file.inputs:
        if spec.name in file.graph.inputs and spec.name not in feeds:
            raise InputError(
                f"cannot make up input {spec.name!r}, which is {spec}. Give it with --input "
                "or --value."
            )
    if dimensions.assumed:
        note(f"assuming {dimensions.assumptions()}; choose with --dim")
    return feeds


def completed_inputs(
    file: ModelFile, args: argparse.Namespace, make: Callable[[tuple[int, ...], DType], Any]
) -> tuple[dict[str, Any], Dimensions]:
    """`make` gives each made-up array of numbers. An input that cannot be made up is left out."""
    feeds = given_inputs(file, args)
    specs = [x for x in file.inputs if x.name in file.graph.inputs or x.name in feeds]
    dimensions = choose_dimensions(specs, feeds, dict(args.dim))

    def tensor(spec: ValueSpec, dtype: DType) -> Any:
        shape = dimensions.shape(spec)
        try:
            return np.full(shape, "text", object) if dtype == dtypes.STRING else make(shape, dtype)
        except (MemoryError, ValueError) as error:
            raise InputError(
                f"input {spec.name!r} of shape {shape} does not fit in memory."
            ) from error

    for spec in specs:
        if spec.name in feeds or spec.dtype is None or spec.shape is None:
            continue
        if spec.kind == "tensor":
            feeds[spec.name] = tensor(spec, spec.dtype)
        elif spec.kind == "sequence":
            feeds[spec.name] = [tensor(spec, spec.dtype) for _ in range(_SEQUENCE_LENGTH)]
    return {spec.name: feeds[spec.name] for spec in specs if spec.name in feeds}, dimensions
