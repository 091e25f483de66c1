"""Decoding image files, through Pillow."""

import io

import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.ops.attributes import choose
from onnx2jax.ops.ml.prepared import Prepared, prepared

# The standard's formats only: for some others, Pillow starts external programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


@prepared("ImageDecoder", since=20)
def image_decoder(*, pixel_format: str = "RGB") -> Prepared:
    mode = choose("pixel_format", pixel_format, {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"})

    def decode(stream: NDArray) -> NDArray:
        try:
            from PIL import Image
        except ImportError:
            raise ImportError("it needs Pillow: pip install pillow") from None
        try:
            with Image.open(io.BytesIO(stream.tobytes()), formats=_FORMATS) as image:
                if image.mode.startswith("I"):  # converting would clip 16-bit grey, not scale it
                    grey = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
                    pixels = np.array(grey.convert(mode))
                else:
                    pixels = np.array(image.convert(mode))
        except (OSError, ValueError, SyntaxError, EOFError):
            return np.zeros((0, 0, len(mode)), np.uint8)  # the standard's answer to a bad stream
        return np.atleast_3d(pixels[..., ::-1].copy() if pixel_format == "BGR" else pixels)

    return decode
