"""A private copy of Pillow's Python modules, for decoding files.

Pillow keeps its limits in module globals, and warns through the process's filters. Both belong
to the user, whose other threads may be using them. So the package is imported a second time, under
another name, and only that copy gets our limits. What the user has set or patched in `PIL` does
not reach it either.
"""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import PIL.Image

from actors.blocks.failures import MAX_PIXELS

MOST_METADATA = 64 << 20
_PACKAGE = "_ingest_pillow"


def _import_package() -> None:
    spec = spec_from_file_location(_PACKAGE, PIL.__file__)
    assert spec and spec.loader
    sys.modules[_PACKAGE] = package = module_from_spec(spec)
    sys.modules[f"{_PACKAGE}._imaging"] = PIL.Image.core  # the compiled part is shared
    spec.loader.exec_module(package)


def _import_quietly(name: str) -> Any:
    """Imports a module of Pillow without its warnings, which concern metadata that we ignore."""
    module = import_module(f"{_PACKAGE}.{name}")
    vars(module)["warnings"] = SimpleNamespace(warn=lambda *_, **__: None)
    return module


if TYPE_CHECKING:
    from PIL import Image, ImageFile, ImageMode, PngImagePlugin, TiffImagePlugin
else:
    _import_package()
    Image, ImageFile, ImageMode, PngImagePlugin = map(
        _import_quietly, ["Image", "ImageFile", "ImageMode", "PngImagePlugin"]
    )
    _import_quietly("JpegImagePlugin")
    TiffImagePlugin = _import_quietly("TiffImagePlugin")

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MOST_METADATA

__all__ = ["MOST_METADATA", "Image", "ImageFile", "ImageMode", "PngImagePlugin", "TiffImagePlugin"]
