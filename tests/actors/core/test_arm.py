"""The decoder's comparisons with libjpeg-turbo, on the core as compiled for 64-bit Arm."""

import os
import runpy
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from actors.core import regions
from tests.actors.core.test_jpeg import (  # noqa: F401  (they run here with this file's `core`)
    test_a_scan_that_takes_the_lanes_several_rounds,
    test_coefficients_that_would_overflow_are_left_to_the_library,
    test_data_that_ends_beside_or_just_below_the_crop_is_refused,
    test_every_size_around_the_edges_of_a_unit,
    test_odd_files_are_exact_or_declined,
    test_photographs_and_their_tiled_copies,
    test_the_largest_coefficients_that_pixels_give,
)
from tests.support.processes import REPOSITORY, run

pytestmark = pytest.mark.slow
COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
    folder = tmp_path_factory.mktemp("arm")
    library, program = folder / "libcore.so", folder / "serve"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", COMPILER)
        runpy.run_path(str(REPOSITORY / "hatch_build.py"))["compile_core"](library)
    run(COMPILER, "-O2", Path(__file__).with_name("serve_decoder.c"), library, "-o", program)
    command = [EMULATOR, "-L", "/usr/aarch64-linux-gnu", program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


@pytest.fixture
def core(emulated, monkeypatch):
    answers = []

    def ask(file, *request):
        emulated.stdin.write(struct.pack("<7i", len(file), *request) + bytes(file))
        emulated.stdin.flush()
        answers.append(regions.Status(emulated.stdout.read(1)[0]))
        return answers[-1]

    def decode(file, crop, is_checked=False, orientation=1):
        if ask(file, is_checked, orientation, crop.top, crop.left, crop.height, crop.width):
            return None
        pixels = emulated.stdout.read(crop.height * crop.width * 3)
        return np.frombuffer(pixels, np.uint8).reshape(crop.height, crop.width, 3)

    monkeypatch.setattr(regions, "decode", decode)
    monkeypatch.setattr(regions, "check", lambda file: ask(file, 0, 1, 0, 0, 0, 0))
    yield
    assert answers, "the test never reached the emulator"
