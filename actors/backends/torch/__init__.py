"""The `torch` back end: nvImageCodec, and kernels that each work on a whole batch."""

from actors.backends.torch.backend import TorchBackend

__all__ = ["TorchBackend"]
