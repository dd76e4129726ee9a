"""Makes Pillow faster in a worker process, with the very same bytes.

A JPEG is decoded only when its pixels are needed, so that a crop and a resize that follow run in
the core. Never install this in the user's own process.
"""

from functools import cache

from actors.deferred import methods, storage


@cache
def install() -> None:
    """Patches Pillow for the rest of this process's life. It needs the compiled core."""
    storage.install()
    methods.install()
