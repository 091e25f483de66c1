"""Operators, grouped by what they do to the integers that they read."""

_ALL, _FIRST = slice(None), slice(1)
RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand")
# Each element of the first output is an element of these inputs. Integers among the others are
# indices, sizes or axes.
MOVES = {
    **dict.fromkeys(RESHAPES, _FIRST),
    **dict.fromkeys(("Slice", "Split", "Tile", "Compress", "BoundedCompress", "Trilu"), _FIRST),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "ReverseSequence"), _FIRST),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth", "CenterCropPad"), _FIRST),
    **dict.fromkeys(("SequenceAt", "SequenceErase", "SplitToSequence"), _FIRST),
    **dict.fromkeys(("ConcatFromSequence", "Optional", "OptionalGetElement"), _FIRST),
    **dict.fromkeys(("Concat", "SequenceConstruct"), _ALL),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND", "Pad"), slice(0, 3, 2)),
    **dict.fromkeys(("SequenceInsert", "TensorScatter"), slice(2)),
    "Where": slice(1, 3),
    "OneHot": slice(2, 3),
    "ai.onnx.ml.ArrayFeatureExtractor": _FIRST,
}
PADS_WITH_ZERO = {"Pad", "Trilu", "CenterCropPad", "BoundedCompress"}
# These choose among their inputs by size.
SELECTIONS = {
    **dict.fromkeys(("Max", "Min", "Clip", "Relu"), _ALL),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "TopK", "BoundedTopK"), _FIRST),
    **dict.fromkeys(("Unique", "BoundedUnique"), _FIRST),
}
COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
POSITIONS = {"ArgMax", "ArgMin", "NonZero", "BoundedNonZero", "MaxPool", "Multinomial"}
POSITIONS |= {"NonMaxSuppression", "BoundedNonMaxSuppression"}
SHAPE_READERS = {"Shape", "Size", "SequenceLength", "OptionalHasElement", "EyeLike"}
# Their 64-bit inputs are indices.
LOOKUPS = {"RotaryEmbedding", "EmbedLayerNormalization", "GatherBlockQuantized", "RoiAlign"}
LOOKUPS |= {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "MaxUnpool"}
THROUGH_FLOATS = {"ReduceL2", "ReduceLogSum", "ReduceLogSumExp"}
# The low 32 bits of the result depend only on those of the operands.
MODULAR = {"Add", "Sub", "Mul", "Neg", "Sum", "CumSum", "ReduceSum", "ReduceSumSquare", "MatMul"}
MODULAR |= {"ReduceProd", "CumProd", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"}
