"""Names the extra to install when a library that only some users need is missing."""

from contextlib import suppress
from importlib.util import find_spec

from ingest.errors import ConfigError

_MODULES = {
    "s3": ("botocore", "pycurl"),
    "gcs": ("google.cloud.storage",),
    "timm": ("timm", "torch"),
    "masks": ("pycocotools",),
    "video": ("av",),
    "torch": ("torch",),
    "tensorflow": ("tensorflow",),
    "arrayrecord": ("array_record",),
    "medical": ("nibabel", "scipy"),
}


def require(extra: str, purpose: str, *, only: str | None = None) -> None:
    """Refuses to go on without an extra of the package.

    Args:
        extra: Its name. One that needs no check passes.
        purpose: What needs it, as the start of the message.
        only: The one module of it that is needed. By default all are.

    Raises:
        ConfigError: It is not installed.
    """
    with suppress(ModuleNotFoundError):  # the package around a module is missing too
        if all(map(find_spec, [only] if only else _MODULES.get(extra, ()))):
            return
    raise ConfigError(f"{purpose} needs an extra: pip install 'ray-ingest[{extra}]'")
