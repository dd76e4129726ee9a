"""JPEGs through DALI's decoder, which takes a whole batch in one call."""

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
        is_all = np.array_equal(self.places, np.arange(len(self.made)))
        return self.decoded if is_all else [self.decoded[at] for at in self.places.tolist()]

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
    def __init__(self, graphs: Graphs, *, regions: bool) -> None:
        """Without `regions`, it decodes whole images and cuts them afterwards."""
        self._graphs, self._regions = graphs, regions

    def decode(
        self, files: Sequence[np.ndarray], regions: np.ndarray, sides: np.ndarray
    ) -> tuple[DaliImages | None, np.ndarray]:
        with suppress(RuntimeError):
            return self._decode(files, regions, sides), np.ones(len(files), bool)
        # DALI fails a whole batch without saying for which files. The library under it does say.
        _, taken = self._judge.decode(files, regions, sides)
        if good := [file for file, is_good in zip(files, taken, strict=True) if is_good]:
            with suppress(RuntimeError):
                return self._decode(good, regions[taken], sides[taken]), taken
        return None, np.zeros(len(files), bool)

    @cached_property
    def _judge(self) -> decoder.NvImageCodecDecoder:
        return decoder.NvImageCodecDecoder(Device("cpu"), regions=self._regions)

    def _decode(
        self, files: Sequence[np.ndarray], regions: np.ndarray, sides: np.ndarray
    ) -> DaliImages:
        if self._graphs.device.stream and not self._graphs.has(decoding, True):
            self._run(*decoder.full_batch()[:2])
        decoded = self._run(files, regions)
        if self._regions:
            sides, regions = regions[:, 2:], regions * [0, 0, 1, 1]
        elif not np.array_equal(np.array(decoded.shape())[:, :2], sides):
            raise RuntimeError("the decoder and the header disagree about the size")
        return DaliImages(self._graphs, decoded, sides, regions, np.arange(len(files)))

    def _run(self, files: Sequence[np.ndarray], regions: np.ndarray) -> Any:
        device, more = self._graphs.device, {"regions": regions.astype(np.int32)}
        return self._graphs.run(
            decoding,
            device.stream is not None,
            threads=decoder.host_threads(device),
            files=files,
            **more if self._regions else {},
        )
