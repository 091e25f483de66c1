"""The lowerings, one file for each family. Importing this package registers them all."""

import importlib
import pkgutil

from onnx2jax.ops.function_bodies import register_function_bodies

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
register_function_bodies()
