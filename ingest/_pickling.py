"""Lets Ray pickle a training function that mentions both `torch` and `source.classes`.

cloudpickle takes those two names for the module `torch.classes`, which it cannot pickle.
"""

import copyreg
import importlib
import sys


def allow_torch_classes() -> None:
    """Makes `torch.classes` picklable. It does nothing before torch is imported."""
    if (module := sys.modules.get("torch.classes")) is not None:
        copyreg.pickle(type(module), lambda _: (importlib.import_module, ("torch.classes",)))


allow_torch_classes()
