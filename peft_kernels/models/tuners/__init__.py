"""One file a method. Each is imported here, and its `Tuner` thereby joins `TUNERS`."""

import importlib
import pkgutil

from peft_kernels.models.tuners.base import TUNERS, Site, Tuner, tuner_of

__all__ = ["TUNERS", "Site", "Tuner", "tuner_of"]

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
