"""The `cpu` back end: the compiled core, and libjpeg-turbo and OpenCV for what it lacks."""

from actors.backends.cpu.filling import fill
from actors.backends.cpu.kernels import KERNELS, execute
from actors.backends.cpu.rendering import decode, finish, render
from actors.backends.cpu.running import run
