"""The kernels for each kind of job. The first that supports a job gets it; the last takes any."""

from onnx2jax.kernels import attention_kernels as attention
from onnx2jax.kernels import conv_kernels as conv
from onnx2jax.kernels import cudnn
from onnx2jax.kernels import dense_kernels as dense
from onnx2jax.kernels.native import (
    activations,
    filled,
    floats,
    moving,
    normalization,
    quantized,
    recurrent,
)
from onnx2jax.kernels.native import attention as native_attention

CONVOLUTION = (
    conv.DEPTHWISE,
    conv.POINTWISE_BY_ROWS,
    conv.POINTWISE,
    conv.INTERLEAVED,
    conv.BATCHED,
    conv.GROUPED_IM2COL,
    conv.SEPARATE,
    conv.IM2COL_BY_ROWS,
    conv.LAX_FROM_ROWS,
    conv.SHIFTED,
    conv.STACKED,
    conv.FEW_OUTPUTS,
    conv.LAX_ON_CPU,
    conv.LAX_ON_GPU,
    conv.LAX,
)
#: For each value of the option `conv`.
CONVOLUTIONS = {"auto": CONVOLUTION, "lax": (conv.LAX_ON_GPU, conv.LAX), "im2col": (conv.IM2COL,)}

PRODUCT = (dense.ROWS_ON_CPU, dense.ROWS, dense.ONE_ROW, dense.MATMUL)
# Without barriers, which other interpreters of a trace may not know.
PORTABLE_PRODUCT = (dense.ROWS, dense.MATMUL)

ATTENTION = (attention.LIBRARY, attention.PLAIN)
# Where cuDNN is in use, this comes before the above. It may decline a job.
CUDNN_ATTENTION = (cudnn.ATTENTION,)

# Where native kernels are in use, these come before the above. They may all decline a job.
NATIVE_CONVOLUTION = (
    floats.CHANNELWISE,
    floats.LARGE_SQUARES,
    floats.SMALL_SQUARES,
    floats.LINES,
    floats.COLUMNS,
    floats.PRODUCT,
)
NATIVE_DENSE = (floats.COLUMNS, floats.PRODUCT)
NATIVE_INTEGERS = (quantized.INTEGERS,)
NATIVE_BLOCKS = (quantized.BLOCKS,)
NATIVE_MAX_POOL = (floats.MAX_POOL,)
NATIVE_SUM_POOL = (floats.SUM_POOL,)
NATIVE_ATTENTION = (native_attention.ATTENTION,)
NATIVE_FILLED = (filled.PRODUCT,)
NATIVE_NORMALIZATION = (normalization.NORMALIZATION,)
NATIVE_SOFTMAX = (normalization.SOFTMAX,)
NATIVE_TRANSPOSE = (moving.TRANSPOSE,)
NATIVE_LSTM = (recurrent.LSTM,)
NATIVE_ACTIVATION = (activations.ACTIVATION,)
NATIVE_POSITIVE = (activations.POSITIVE,)
