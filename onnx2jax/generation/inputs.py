"""What the caller gives besides tokens: the model's other inputs, and how to embed a token."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.api.model import Model
from onnx2jax.errors import InputError
from onnx2jax.generation.interface import EMBEDDINGS, ENCODED, ENCODER_MASK, Interface
from onnx2jax.generation.prompts import arrays_for, is_traced, with_width
from onnx2jax.ir import Signature
from onnx2jax.ir.feeds import suggestion
from onnx2jax.runtime.buckets.bucketing import coarse
from onnx2jax.support.text import first_few


def checked_inputs(interface: Interface, inputs: Any) -> dict[str, Any]:
    """The inputs as arrays of the declared types. The prompt's embeddings may be among them."""
    inputs = {} if inputs is None else inputs
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must map names to arrays, but it is a {type(inputs).__name__}.")
    specs = dict(interface.others)
    if EMBEDDINGS in inputs and EMBEDDINGS in interface.inputs:
        specs[EMBEDDINGS] = interface.inputs[EMBEDDINGS]
    for name in inputs.keys() - specs.keys():
        if name in interface.inputs:
            raise InputError(f"generation sets the input {name!r} itself. Leave it out of inputs.")
        raise InputError(f"the model has no input {name!r}.{suggestion(name, specs)}")
    if ENCODER_MASK in specs and ENCODED in inputs and ENCODER_MASK not in inputs:
        inputs = {**inputs, ENCODER_MASK: np.ones(np.shape(inputs[ENCODED])[:2], np.int32)}
    if missing := [name for name in specs if name not in inputs]:
        raise InputError(
            f"the model cannot generate: there is no value to give its input "
            f"{first_few(missing, 3)}. Pass one in inputs={{...}}."
        )
    return Signature(specs.values(), (), specs).checked(inputs)


def for_each_row(interface: Interface, inputs: Mapping[str, Any], batch: int) -> dict[str, Any]:
    """With the batch as the first axis of each. One row serves all sequences."""
    context = {}
    for name, x in inputs.items():
        x = x if interface.has_batch(name) else x[None]
        if len(x) not in (1, batch):
            raise InputError(
                f"input {name!r} has {len(x)} rows, but there are {batch} prompts. Give a prompt "
                "for each row."
            )
        context[name] = arrays_for(x).broadcast_to(x, (batch, *x.shape[1:]))
    return context


def with_padded_source(context: Mapping[str, Any]) -> tuple[dict[str, Any], int | None]:
    """With the encoder's inputs padded to a bucket, and their true length if they are."""
    names = context.keys() & {ENCODED, ENCODER_MASK}
    lengths = {context[name].shape[1] for name in names}
    if len(lengths) != 1 or 0 in lengths:
        return dict(context), None
    [length] = lengths
    padded = {name: with_width(context[name], source_capacity(length)) for name in names}
    return {**context, **padded}, length


def source_capacity(length: int | None) -> int:
    return max(coarse(length), 32) if length else 0


def as_embedder(embed: Any, interface: Interface) -> Any:
    """A pytree for `embedded`."""
    if (embed is not None) > (EMBEDDINGS in interface.inputs):
        raise InputError(f"embed is for a model that takes {EMBEDDINGS!r}, and this one does not.")
    if embed is None or isinstance(embed, Model | jax.tree_util.Partial):
        return embed
    if callable(embed):
        return jax.tree_util.Partial(embed)
    if getattr(embed, "ndim", None) != 2 or not dtypes.is_float(embed.dtype):
        raise InputError(
            "embed must be a table of floats with a row for each token, a Model or a function, "
            f"but it is a {type(embed).__name__} of shape {np.shape(embed)}."
        )
    return jnp.asarray(embed)


def embedded(embed: Any, ids: Any, interface: Interface) -> Any:
    if embed is None:
        raise InputError(
            f"the model takes {EMBEDDINGS!r} in place of token ids. Pass embed=, with the table of "
            "embeddings or with a model or a function that looks them up."
        )
    vectors = embed(ids) if callable(embed) else jnp.take(embed, ids, 0)
    vectors = next(iter(vectors.values())) if isinstance(vectors, Mapping) else vectors
    width = (interface.inputs[EMBEDDINGS].shape or (None,))[-1]
    shape = np.shape(vectors)
    if shape[:-1] != ids.shape or (isinstance(width, int) and shape[-1] != width):
        raise InputError(
            f"for ids of shape {ids.shape}, embed must give {(*ids.shape, width)}, but it gives "
            f"{shape}."
        )
    return vectors if is_traced(vectors) else jnp.asarray(vectors)
