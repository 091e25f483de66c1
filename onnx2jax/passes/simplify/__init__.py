"""Recognising what exporters spell out. Every rewrite in this folder is found by itself."""

import importlib
import pkgutil

from onnx2jax.passes.patterns import rewrites_in

_FILES = (importlib.import_module(x.name) for x in pkgutil.iter_modules(__path__, f"{__name__}."))
REWRITES = [one for file in _FILES for one in rewrites_in(file)]
