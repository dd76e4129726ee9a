"""Compiles the core for a wheel or an editable install, or in place when run as a script."""

import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent
# A fused multiply-add rounds once, and would change pixels from one processor to the next.
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-Wall", "-Wextra"]
FLAGS += ["-fno-math-errno", "-fno-trapping-math"]  # these change no result, and allow vectors
_SHARED = ["-fPIC", "-fvisibility=hidden"]


def library_path() -> Path:
    return runpy.run_path(str(ROOT / "actors/core/library.py"))["path"]()


def compile_core(library: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    sources = sorted(library_path().parent.rglob("*.c"))
    # Renamed into place, so that no process loads half a file.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:

        def compiled(source: Path) -> Path:
            part = Path(folder, f"{source.parent.name}-{source.stem}.o")
            subprocess.run([*compiler, *FLAGS, *_SHARED, "-c", source, "-o", part], check=True)
            return part

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            parts = [*threads.map(compiled, sources)]
        built = Path(folder, library.name)
        subprocess.run([*compiler, "-shared", *parts, "-lm", "-o", built], check=True)
        built.replace(library)


def build_in_place() -> None:
    if not (library := library_path()).exists():
        compile_core(library)
    for stale in set(library.parent.glob("libcore-*.so")) - {library}:
        stale.unlink()


def add_to_wheel(build_data: dict[str, Any], folder: str) -> None:
    place = library_path().relative_to(ROOT)
    compile_core(library := Path(folder, place.name))
    build_data["force_include"][str(library)] = str(place)
    # It uses nothing of Python's, so one wheel serves every version.
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    build_data.update(pure_python=False, tag=f"py3-none-{platform}")


def get_build_hook() -> type:
    """hatchling calls this. As a script, the file runs without hatchling."""
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class CoreHook(BuildHookInterface):
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            self._folder = tempfile.TemporaryDirectory()
            try:
                if version == "editable":
                    build_in_place()
                else:
                    add_to_wheel(build_data, self._folder.name)
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"ingest will run without its compiled core: {error}")

        def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
            self._folder.cleanup()

    return CoreHook


if __name__ == "__main__":
    try:
        build_in_place()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The core was not built: {error}")
