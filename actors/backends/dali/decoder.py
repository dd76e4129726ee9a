"""Decodes JPEGs with DALI, which takes a whole batch in one call."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from nvidia.dali import fn

from actors.backends.dali.graphs import Graphs
from actors.backends.torch import decoder
from actors.backends.torch.device import Device
from actors.backends.torch.stacks import PackedImages


@dataclass
class DaliImages:
    """Some of the images that DALI has decoded, still in its own memory."""

    graphs: Graphs
    decoded: Any
    made: np.ndarray
    regions: np.ndarray
    places: np.ndarray

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, places=self.places[rows])

    def listed(self) -> Any:
        return [self.decoded[at] for at in self.places.tolist()]

    def packed(self) -> PackedImages:
        sizes, pitches = 3 * self.made.prod(1), 3 * self.made[:, 1]
        data = self.graphs.copied(self.decoded, sizes.sum() + pitches.max())
        starts = sizes.cumsum() - sizes + self.regions[:, 0] * pitches + 3 * self.regions[:, 1]
        everything = PackedImages(data, starts, pitches, self.regions[:, 2:], 3, self.graphs.device)
        return everything.take(self.places)


def decoding(on_gpu: bool, files: Any, regions: Any = None) -> Any:
    options = {
        "device": "mixed" if on_gpu else "cpu",
        "adjust_orientation": False,
        "jpeg_fancy_upsampling": True,
        # Sharing a batch between two decoders would tie a sample's pixels to its row.
        "hw_decoder_load": 1.0,
    }
    if regions is None:
        return fn.decoders.image(files, **options)
    return fn.decoders.image_slice(
        files, start=regions[0:2], shape=regions[2:4], axes=[0, 1], **options
    )


class DaliDecoder:
    """Decodes batches with DALI, and notices when DALI changes decoders.

    If one file fails in the hardware decoder, DALI silently gives the whole batch to another, whose
    pixels differ. Each batch therefore ends in a known image, the probe, which shows that.
    """

    def __init__(self, graphs: Graphs, *, regions: bool) -> None:
        """Makes a decoder. Without `regions`, it decodes whole images and then cuts them."""
        self._graphs, self._regions = graphs, regions
        self._probe = decoder.probe()
        self._usual_pixels = np.empty(0)

    def decode(
        self, files: Sequence[np.ndarray], regions: np.ndarray, sides: np.ndarray
    ) -> tuple[DaliImages | None, np.ndarray]:
        def decoded(rows: np.ndarray) -> DaliImages | None:
            with suppress(RuntimeError):
                return self._decode([files[row] for row in rows], regions[rows], sides[rows])
            return None

        every = np.arange(len(files))
        if images := decoded(every):
            return images, np.ones(len(files), bool)
        # DALI does not say which files failed, and each failure costs a pipeline. So the library
        # under it is asked first.
        rows = every[self._judge.decode(files, regions, sides)[1]]
        if len(rows) and not (images := decoded(rows)):
            rows = decoder.sifted(rows, lambda some: np.full(len(some), bool(decoded(some))))
            images = decoded(rows) if len(rows) else None
        return images, np.isin(every, rows) & bool(images)

    @cached_property
    def _judge(self) -> decoder.NvImageCodecDecoder:
        return decoder.NvImageCodecDecoder(Device("cpu"), regions=self._regions)

    def _decode(
        self, files: Sequence[np.ndarray], regions: np.ndarray, sides: np.ndarray
    ) -> DaliImages:
        (probe,), its_region, its_sides = self._probe
        if not self._graphs.has(decoding, self._graphs.device.stream is not None):
            # The hardware never gets more files than a pipeline's first batch had.
            count = decoder.MOST_IMAGES + 1 if self._graphs.device.stream else 1
            self._usual_pixels = _last(self._run([probe] * count, its_region.repeat(count, 0)))
        regions, sides = np.vstack([regions, its_region]), np.vstack([sides, its_sides])
        decoded = self._run([*files, probe], regions)
        if not np.array_equal(_last(decoded), self._usual_pixels):
            raise RuntimeError("the batch went to another decoder")
        if self._regions:
            sides, regions = regions[:, 2:], regions * [0, 0, 1, 1]
        elif not np.array_equal(np.array(decoded.shape())[:, :2], sides):
            raise RuntimeError("the decoder and the header disagree about the size")
        return DaliImages(self._graphs, decoded, sides, regions, np.arange(len(files)))

    def _run(self, files: Sequence[np.ndarray], regions: np.ndarray) -> Any:
        device = self._graphs.device
        more = {"regions": regions.astype(np.int32)}
        return self._graphs.run(
            decoding,
            device.stream is not None,
            threads=decoder.host_threads(device),
            files=files,
            **more if self._regions else {},
        )


def _last(images: Any) -> np.ndarray:
    return np.array(images[len(images) - 1].as_cpu())
