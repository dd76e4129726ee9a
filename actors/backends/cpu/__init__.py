"""The `cpu` back end: the compiled core, and libjpeg-turbo and OpenCV for what it lacks."""

from actors.backends.cpu.kernels import KERNELS, execute
from actors.backends.cpu.runner import run
