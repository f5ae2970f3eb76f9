"""The built-in strategies, a file for each. Each is written as a plug-in is, and is registered by being here."""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
