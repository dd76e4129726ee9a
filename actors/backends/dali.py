"""The `dali` back end: region decoding and DALI's operators, fed through external sources."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types

from actors.backends.program import MAX_BATCH, Program, colour_table
from actors.operations import GREY_WEIGHTS

# A forked child, such as a DataLoader's worker, drops the other threads' back ends, and a
# pipeline's destructor would then wait for ever for threads that the child does not have.
_backends: "weakref.WeakSet[Backend]" = weakref.WeakSet()
_kept_for_child: list["Backend"] = []
os.register_at_fork(
    before=lambda: _kept_for_child.extend(_backends), after_in_parent=_kept_for_child.clear
)


class Backend:
    antialiases = True

    def __init__(self, device: str) -> None:
        self._gpu = None if device == "cpu" else int(device.removeprefix("cuda:"))
        self._pipelines: dict[tuple[bool, int], Pipeline] = {}
        _backends.add(self)

    def run(self, programs: Sequence[Program]) -> Any:
        slots = max(len(program.colours) for program in programs)
        key = programs[0].antialias, slots
        # Put back only after a success: a pipeline that has met a bad file is unusable.
        pipeline = self._pipelines.pop(key, None) or _build(self._gpu, *key)
        geometry = np.array(
            [(*p.region, *p.resized, *p.window, *p.flips) for p in programs], np.int32
        )
        inputs = {
            "files": [np.frombuffer(program.jpeg.data, np.uint8) for program in programs],
            "geometry": geometry,
        }
        if slots:
            inputs["colours"] = colour_table(programs)
        # With no stream given, `run` returns once the device has finished.
        (images,) = pipeline.run(None, **inputs)
        self._pipelines[key] = pipeline
        return images.as_tensor()

    def to_host(self, batch: Any) -> np.ndarray:
        return np.array(batch.as_cpu())


def _build(gpu: int | None, antialias: bool, slots: int) -> Pipeline:
    # No prefetching here: a worker runs two pipelines in turn, each from its own thread.
    pipeline = Pipeline(MAX_BATCH, 1 if gpu is None else 4, gpu, prefetch_queue_depth=1)
    with pipeline:
        geometry = fn.external_source(name="geometry", dtype=types.INT32, ndim=1)
        images = fn.decoders.image_slice(
            fn.external_source(name="files", dtype=types.UINT8, ndim=1),
            device="cpu" if gpu is None else "mixed",
            start=geometry[0:2],
            shape=geometry[2:4],
            axes=[0, 1],
            adjust_orientation=False,
            jpeg_fancy_upsampling=True,
            # Sharing a batch between two decoders would tie a sample's pixels to its row.
            hw_decoder_load=1.0,
        )
        images = fn.resize(
            images, size=fn.cast(geometry[4:6], dtype=types.FLOAT), antialias=antialias
        )
        images = fn.slice(images, start=geometry[6:8], shape=geometry[8:10], axes=[0, 1])
        images = fn.flip(images, vertical=geometry[10], horizontal=geometry[11])
        if slots:
            colours = fn.external_source(name="colours", dtype=types.FLOAT, ndim=2)
            colours = colours if gpu is None else colours.gpu()
            area = geometry[8] * geometry[9]
            for slot in range(slots):
                images = _recolour(images, colours[slot], area if gpu is None else area.gpu())
        pipeline.set_outputs(images)
    return pipeline


def _recolour(images: Any, slot: Any, area: Any) -> Any:
    """As arithmetic, since `color_twist` defines contrast and saturation differently."""

    def grey(pixels: Any) -> Any:
        red, green, blue = (pixels[:, :, c : c + 1] * w for c, w in enumerate(GREY_WEIGHTS))
        return red + green + blue

    # Integer sums are exact, so no sample depends on how the batch is reduced.
    sums = fn.reductions.sum(images, axes=[0, 1], keep_dims=True, dtype=types.UINT64)
    mean = fn.cast(grey(fn.cast(sums, dtype=types.FLOAT)) / area, dtype=types.UINT8)
    return fn.cast(images * slot[0] + (grey(images) * slot[1] + mean * slot[2]), dtype=types.UINT8)
