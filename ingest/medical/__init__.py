"""From NIfTI files to nnU-Net's arrays, and back."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ingest.errors import ConfigError


def extra(module: str) -> Any:
    if find_spec(module.partition(".")[0]) is None:
        raise ConfigError(f"volumes need {module}: pip install 'ray-ingest[medical]'")
    return import_module(module)
