"""The rules, in a file for each family of operators. Importing this registers them.

A rule first says which sizes must be equal, and then reads its inputs: a call gives each in the
sizes that stand for its own at that moment, so that equal sizes have equal room.
"""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
