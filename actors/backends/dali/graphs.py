"""Small DALI pipelines that are called like functions, and tensors to and from them."""

import ctypes
import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn

from actors.backends.torch.decoder import MOST_IMAGES
from actors.backends.torch.device import Device

Graph = Callable[..., Any]
"""A function from a DALI graph's input nodes to its output node."""
_NO_MEMORY = re.compile("out of memory|bad_alloc|can't allocate|MemoryAllocation", re.IGNORECASE)


def build(
    graph: Graph, settings: tuple[Hashable, ...], names: list[str], gpu: int | None, threads: int
) -> Pipeline:
    """Builds the pipeline. The input `images` lies on the device, and the others on the host."""
    # No prefetching here: a worker runs two blocks at once, each in a thread of its own.
    pipeline = Pipeline(MOST_IMAGES + 1, threads, gpu, prefetch_queue_depth=1)
    images = {"device": "cpu" if gpu is None else "gpu", "layout": "HWC"}
    with pipeline:
        inputs = {n: fn.external_source(name=n, **images if n == "images" else {}) for n in names}
        pipeline.set_outputs(graph(*settings, **inputs))
    return pipeline


class Graphs:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._pipelines: dict[Hashable, Pipeline] = {}

    def has(self, graph: Graph, *settings: Hashable) -> bool:
        return (graph, settings) in self._pipelines

    def run(self, graph: Graph, *settings: Hashable, threads: int = 1, **inputs: Any) -> Any:
        """Returns a DALI list of tensors.

        DALI knows nothing of torch's stream, so both sides wait.
        """
        # Put back only after a success: a pipeline that has failed is unusable.
        pipeline = self._pipelines.pop((graph, settings), None)
        pipeline = pipeline or build(graph, settings, [*inputs], self.device.place.index, threads)
        self.device.wait()
        try:
            (output,) = pipeline.run(None, **inputs)
        except RuntimeError as error:
            if _NO_MEMORY.search(str(error)):
                raise MemoryError from None
            raise
        self._pipelines[graph, settings] = pipeline
        return output

    def fed(self, pixels: torch.Tensor) -> torch.Tensor | np.ndarray:
        """Wraps a tensor for DALI, which would otherwise ask for torch's CUDA stream each time."""
        return pixels.contiguous() if self.device.stream else pixels.contiguous().numpy()

    def copied(self, images: Any, size: int | np.integer) -> torch.Tensor:
        """Copies the images end to end into a flat torch tensor, since DALI reuses its memory."""
        data = self.device.empty(int(size))
        stream = self.device.stream
        on_stream = [ctypes.c_void_p(stream.cuda_stream)] if stream else []
        images.copy_to_external(ctypes.c_void_p(data.data_ptr()), *on_stream)
        return data
