"""Classical models. They take a row for each sample, or one sample alone."""

from typing import Any

from onnx2jax.padding.call import Call, carried, rule
from onnx2jax.padding.rules.common import check_lengths, data_of
from onnx2jax.padding.rules.pointwise import apart
from onnx2jax.padding.values import vector
from onnx2jax.sizes.expressions import fixed, same

_BY_ELEMENT = "Binarizer", "LabelEncoder", "OneHotEncoder"


@rule("onnx2jax.Prepared", "ai.onnx.ml.Binarizer", "ai.onnx.ml.Normalizer")
def by_row(call: Call) -> Any:
    if call.node.file_nodes[0].op_type in _BY_ELEMENT:
        return apart(call.within(call["x"].shape), ())
    rank = call["x"].ndim
    return apart(call, range(rank > 1, rank))


@rule("ai.onnx.ml.ArrayFeatureExtractor")
def features(call: Call) -> Any:
    x = call.op("Unsqueeze", call["x"], vector([0])) if call["x"].ndim == 1 else call["x"]
    check_lengths(call, call["indices"], x.shape[-1])  # none counts from the end
    return call.op("Gather", x, call.op("Reshape", call["indices"], vector([-1])), axis=-1)


@rule("ai.onnx.ml.FeatureVectorizer")
def joined_features(call: Call) -> Any:
    rows = [x.shape[0] if x.ndim > 1 else 1 for x in call.inputs]
    for x, count in zip(call.inputs, rows, strict=True):
        same(count, rows[0])
        for size in x.shape[x.ndim > 1 :]:
            fixed(size)
    return carried(call.run_on([*map(data_of, call.inputs)]), rows[:1])
