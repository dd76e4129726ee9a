"""Decodes chosen frames from one range of a file's bytes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from actors.blocks.failures import BadSample
from actors.codecs.video import containers, ffmpeg
from actors.codecs.video.index import VideoIndex, VideoStream


def new_decoder(stream: VideoStream) -> Any:
    context = ffmpeg.pyav().CodecContext.create(stream.codec, "r")
    context.height, context.width = stream.stored_sides
    context.colorspace, context.color_range = stream.colour
    context.extradata, context.reorder_depth = stream.extradata, stream.reorder_depth
    if stream.codec_tag:  # which tells of some encoders' known faults
        context.codec_tag = stream.codec_tag
    ffmpeg.make_strict(context)
    return context


def packet_of(data: bytes | memoryview, number: int) -> Any:
    """Makes a packet whose frame will have this number as its timestamp."""
    packet = ffmpeg.pyav().Packet(len(data))  # with the padding that decoders read into
    packet.update(data)
    packet.pts = number
    return packet


def byte_range(index: VideoIndex, numbers: Sequence[int]) -> tuple[int, int]:
    """Returns the start and the end of the bytes that these frames need."""
    packets, starts, _ = index.frames.between(min(numbers), max(numbers) + 1)
    first, stop = int(starts.min()), int(packets.max()) + 1
    if index.stream.transport:
        # A packet's last bytes may lie in the group in which the next one starts.
        offsets = index.packets.between(first, min(stop + 64, index.packets.rows))[0]
        later = np.unique(offsets[offsets > offsets[stop - 1 - first]])
        return int(offsets[0]), int(later[1]) if len(later) > 1 else index.size
    offsets, sizes, _ = index.packets.between(first, stop)
    return int(offsets.min()), int((offsets + sizes).max())


class Clip(NamedTuple):
    """A video, of whose file only a part may have been read."""

    video: VideoIndex
    data: memoryview
    offset: int = 0
    """Where `data` starts in the file."""

    def frames(
        self, numbers: Sequence[int], sides: tuple[int, int] | None = None
    ) -> Iterator[np.ndarray]:
        """Yields these frames as upright H,W,3 uint8. The numbers must rise.

        Their pixels are as stored, and so may not be square. With `sides`, they are resized to
        those before they are turned.
        """
        stream = self.video.stream
        reformatter = ffmpeg.pyav().video.reformatter.VideoReformatter()
        height, width = sides or (None, None)
        is_transposed, down, across = stream.turn
        for frame in self.stored_frames(numbers):
            with ffmpeg.failing_as("its colours cannot be converted to RGB"):
                rgb = reformatter.reformat(frame, width, height, "rgb24", threads=1)
            pixels = rgb.to_ndarray().swapaxes(0, 1) if is_transposed else rgb.to_ndarray()
            yield pixels[:: -1 if down else 1, :: -1 if across else 1]

    def stored_frames(self, numbers: Sequence[int]) -> Iterator[Any]:
        """Yields these frames as FFmpeg decodes them. The numbers must rise."""
        found = self.video.frames.between(numbers[0], numbers[-1] + 1)
        packets, starts, _ = found[:, np.subtract(numbers, numbers[0])]
        wanted = {packet: at for at, packet in enumerate(packets.tolist())}
        done = 0
        with ffmpeg.failing_as("it is damaged"):
            for frame in self._decoded(packets, starts):
                if frame.is_corrupt:
                    raise BadSample(f"it is damaged near frame {numbers[done]:,}")
                if frame.pts in wanted:
                    if wanted[frame.pts] != done:
                        break
                    yield frame
                    if (done := done + 1) == len(numbers):
                        return
        raise BadSample(f"it is damaged: frame {numbers[done]:,} is missing or out of order")

    def _decoded(self, packets: np.ndarray, starts: np.ndarray) -> Iterator[Any]:
        """Decodes these packets, and of the others only those on which they may depend."""
        first, stop = int(starts.min()), int(packets.max()) + 1
        offsets, sizes, is_spare = self.video.packets.between(first, stop)
        data, offsets = self.data, offsets - self.offset
        if transport := self.video.stream.transport:
            data = containers.transport_payload(data[offsets[0] :], *transport).data
            offsets = sizes.cumsum() - sizes
        is_spare[packets - first] = False
        ends, offsets = (offsets + sizes).tolist(), offsets.tolist()
        decoder = new_decoder(self.video.stream)
        for run in _runs(packets, starts):
            for number in run:
                if not is_spare[at := number - first]:
                    yield from decoder.decode(packet_of(data[offsets[at] : ends[at]], number))
            yield from decoder.decode(None)
            decoder.flush_buffers()


def _runs(packets: np.ndarray, starts: np.ndarray) -> list[range]:
    """Returns the stretches of packets to decode, each from a keyframe on."""
    runs: list[range] = []
    for start, packet in sorted(zip(starts.tolist(), packets.tolist(), strict=True)):
        if runs and start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, packet + 1))
        else:
            runs.append(range(start, packet + 1))
    return runs
