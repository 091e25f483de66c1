"""Recognising the files that people mistake for an ONNX model, or for its external data."""

import re

#: How many of a file's first bytes `identify` looks at.
HEAD = 4096

_TO_ONNX = "Export the model to ONNX"
_POINTER = rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)"
_KINDS = {
    _POINTER: (
        "a Git LFS pointer, not the file that it points to. Run `git lfs pull`, or download the "
        "file itself"
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype\s+html|!--|(html|head|body|meta|script|title)[\s>])": (
        "an HTML page, such as a login, preview or error page. Download the raw file; on "
        "huggingface.co its address has /resolve/ in place of /blob/"
    ),
    rb"(\xef\xbb\xbf)?\s*<(\?xml|Error>|net\s)": (
        "an XML document, such as a server's error or an OpenVINO model. Download the ONNX file"
    ),
    rb"PK\x03\x04.*?(data\.pkl|archive_format)|\x80\x02\x8a\x0al\xfc\x9cF": (
        "a PyTorch checkpoint (a zip archive or a pickle), which onnx2jax never opens. "
        f"{_TO_ONNX} with torch.onnx.export"
    ),
    rb"PK(\x03\x04|\x05\x06)": "a zip archive. Unpack it and load the .onnx file, if it has one",
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": (
        "a compressed file or a tar archive. Unpack it and load the .onnx file"
    ),
    rb".{4}\x00{4}\{\s*\"": (
        f"a safetensors file, which holds weights but no graph. {_TO_ONNX}, with "
        "torch.onnx.export or optimum-cli"
    ),
    rb".{4}ORTM": (
        "in onnxruntime's own .ort format, which only it reads. Load the .onnx file that it was "
        "converted from"
    ),
    rb".{4}TFL3": f"a TensorFlow Lite model. {_TO_ONNX} with tf2onnx",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model. {_TO_ONNX} with tf2onnx",
    rb"GGUF": "a GGUF file, which holds weights but no graph. Load the model's ONNX export",
    rb"\x93NUMPY": "a NumPy array. Pass the path of the .onnx file",
    rb"\x80[\x02-\x05]": (
        f"a Python pickle, which onnx2jax never opens. {_TO_ONNX}, with skl2onnx or "
        "torch.onnx.export"
    ),
}


def identify(data: bytes) -> str | None:
    """What the data is and what to do, as the end of a sentence that starts "the file is".

    Ask only about data that has proved unusable: a model or its weights can start with anything.
    """
    if not data:
        return "empty. Download, copy or export it again"
    head = data[:HEAD]
    return next((kind for start, kind in _KINDS.items() if re.match(start, head, re.S)), None)


def is_pointer(data: bytes) -> bool:
    return bool(re.match(_POINTER, data))
