"""Makes a video's index. Frames are counted by decoding them wherever the packets leave a doubt."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from actors.blocks.failures import BadSample
from actors.codecs.video import containers, ffmpeg
from actors.codecs.video.decoder import new_decoder, packet_of
from actors.codecs.video.index import VERSION, PagedColumns, VideoIndex, VideoStream
from actors.codecs.video.units import Facts, facts_of
from actors.process import memory

MOST_FRAMES = 2_000_000
_ONE_FRAME_A_PACKET = "h264", "hevc", "vp9", "av1"
_MOST_REORDERING = 32
_MOST_SQUEEZE = 8
_NO_TIME = -(1 << 62)
_PACKET = np.dtype(
    [
        *((name, np.int64) for name in ("offset", "size", "pts", "dts")),
        *((name, bool) for name in ("is_hidden", "is_key")),
        *((name, np.int8) for name in Facts._fields),
    ]
)


def make_index(file: BinaryIO, size: int) -> VideoIndex:
    """Makes a video's index. It reads the file once, or twice if it must be decoded.

    Raises:
        BadSample: It is no video, is cut or damaged, or is over a limit.
    """
    containers.check_whole(file, size)
    with ffmpeg.first_stream(file) as source, ffmpeg.failing_as("it is damaged"):
        _check_length(len(source.index_entries))
        memory.need(ffmpeg.decoder_bytes(source.codec_context.height, source.codec_context.width))
        survey = _Survey(file, size, source)
        packets = np.fromiter(survey.packets(), _PACKET)
        stream = survey.stream()
        container = source.container.format.name
        tick = 1e6 * source.time_base
        rate = source.guessed_rate or 25
        # After damage, FFmpeg passes over packets until it finds its way again.
        if len(packets) < (listed := sum(entry.size > 0 for entry in source.index_entries)):
            raise BadSample(f"it is cut short or damaged: {len(packets):,} of {listed:,} frames")
    shown = np.flatnonzero(~packets["is_hidden"])
    shown = shown[np.argsort(packets["pts"][shown], kind="stable")]
    ranks, has_true_times = packets["pts"], container != "avi"
    is_key = packets["is_key"]
    is_reference = packets["is_reference"] > 0
    if not (has_true_times and _is_plain(packets, shown, stream, survey.first)):
        shown, stream.reorder_depth, is_intra = _decode_all(file, len(packets))
        ranks, is_key = np.full(len(packets), -1), is_key & is_intra
        ranks[shown] = np.arange(len(shown))
        # A packet that gives no frame may be the second field of another.
        is_reference |= (ranks < 0).any()
    is_spare = ~is_reference & (packets["layer"] == packets["layer"].max())
    stamps = packets["pts" if has_true_times else "dts"][shown]
    frames = PagedColumns.of(shown, _starts(shown, ranks, is_key), _times(stamps, tick, rate))
    places = PagedColumns.of(packets["offset"], packets["size"], is_spare)
    return VideoIndex(VERSION, stream, places, frames, size)


def _check_length(frames: int) -> None:
    if frames > MOST_FRAMES:
        raise BadSample(f"it has more than the limit of {MOST_FRAMES:,} frames")


class _Survey:
    """One pass over a stream's packets, which decodes only up to the first frame."""

    def __init__(self, file: BinaryIO, size: int, source: Any) -> None:
        self._file, self._size, self._source = file, size, source
        self._context = source.codec_context
        self._extradata = self._context.extradata or b""
        self._transport: tuple[int, int] | None = None
        self._has_key = False
        self.first: Any = None
        """The first frame, whose timestamp is the number of its packet."""

    def packets(self) -> Iterator[tuple[Any, ...]]:
        """Yields a row of `_PACKET` for each packet."""
        container, codec = self._source.container, self._context.codec.canonical_name
        number = offset = 0
        needs_parameters = False
        for packet in container.demux(self._source):
            if not packet.size:
                continue
            _check_length(number + 1)
            if packet.is_corrupt:
                raise BadSample(f"it is cut short or damaged at packet {number:,}")
            if packet.has_sidedata("new_extradata"):
                raise BadSample(f"its codec's settings change at packet {number:,}; re-encode it")
            facts = facts_of(codec, self._extradata, data := bytes(packet))
            is_key = packet.is_keyframe and (facts.has_parameters or not needs_parameters)
            needs_parameters |= facts.has_parameters and number > 0
            if container.format.name == "mpegts":
                offset = offset if packet.pos is None else packet.pos
                is_key = (is_key or not number) and self._starts_a_group(offset, data, number)
            else:
                offset = containers.offset_of(self._file, packet.pos, data)
            stamps = [_NO_TIME if stamp is None else stamp for stamp in (packet.pts, packet.dts)]
            if self.first is None:
                self._decode(packet, number)
            is_key = is_key and (facts.is_fresh_start or self._decodes_alone(data))
            yield offset, len(data), *stamps, packet.is_discard, is_key, *facts
            number += 1
        if self.first is None and number:
            self.first = next(iter(self._context.decode(None)), None)
        if self.first is None:
            raise BadSample("it has no frames that can be decoded")

    def stream(self) -> VideoStream:
        context, frame = self._context, self.first
        aspect = self._source.sample_aspect_ratio or 1
        if not 1 / _MOST_SQUEEZE <= aspect <= _MOST_SQUEEZE:
            raise BadSample(f"its pixels are {float(aspect):g} times as wide as high")
        ffmpeg.check_frame_size(frame.height, width := max(1, round(frame.width * aspect)))
        return self._bare_stream((frame.height, frame.width), width, _turn(frame), context)

    def _bare_stream(self, sides: Any, width: int, turn: Any, context: Any) -> VideoStream:
        tag = ""
        with suppress(UnicodeError):
            tag = context.codec_tag.strip("\0")
        colour = context.colorspace, context.color_range
        settings = self._extradata, sides, context.reorder_depth, colour
        return VideoStream(
            context.name, tag if len(tag) == 4 else "", *settings, width, turn, self._transport
        )

    def _decode(self, packet: Any, number: int) -> None:
        self._has_key |= packet.is_keyframe
        self.first = next(iter(_frames(self._context, packet, number, self._has_key)), None)

    def _starts_a_group(self, position: int, data: bytes, number: int) -> bool:
        """Whether the payload of the transport packet at this position starts with these bytes."""
        if self._transport is None:
            unit = containers.transport_unit(self._file, position, self._size)
            self._transport = self._source.id, unit
        head = containers.peek(self._file, position, self._transport[1])
        payload = containers.transport_payload(head, *self._transport).tobytes()
        is_start = bool(payload) and data.startswith(payload[: len(data)])
        if not (is_start or number):
            raise BadSample("it starts within a frame; copy it into an MP4 with `ffmpeg -c copy`")
        return is_start

    def _decodes_alone(self, data: bytes) -> bool:
        """Tries a packet that is marked as a keyframe. Some are only the start of a refresh."""
        context = self._context
        decoder = new_decoder(self._bare_stream((context.height, context.width), 0, (), context))
        with suppress(ffmpeg.pyav().FFmpegError):
            frames = decoder.decode(packet_of(data, 0)) + decoder.decode(None)
            return any(_is_intra(frame) and not frame.is_corrupt for frame in frames)
        return False


def _frames(context: Any, packet: Any, number: int, has_key: bool) -> list[Any]:
    """Decodes a packet. Errors before the first keyframe pass, as a recording may start there."""
    packet.pts = number
    with suppress(*() if has_key else (ffmpeg.pyav().FFmpegError,)):
        return context.decode(packet)
    return []


def _is_intra(frame: Any) -> bool:
    return bool(frame.pict_type == ffmpeg.pyav().video.frame.PictureType.I)


def _turn(frame: Any) -> tuple[bool, bool, bool]:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if (a or d) and (b or c):
        raise BadSample(f"it is to be shown turned by {frame.rotation}°, which is no right angle")
    return (True, b < 0, c < 0) if b or c else (False, d < 0, a < 0)


def _is_plain(packets: np.ndarray, shown: np.ndarray, stream: VideoStream, first: Any) -> bool:
    """Whether each packet gives one frame, and the timestamps give their order."""
    times = packets["pts"][shown]
    moves = np.abs(shown - np.sort(shown))
    return bool(
        stream.format in _ONE_FRAME_A_PACKET
        and packets["is_plain"].all()
        and packets["is_key"][0]
        and shown[:1].tolist() == [first.pts]
        and not (first.interlaced_frame or first.is_corrupt)
        and times[0] > _NO_TIME
        and np.diff(times).all()
        and moves.max() <= _MOST_REORDERING
        # Some muxers stamp the packets of a stream with B-frames in their stored order.
        and (moves.any() or not stream.reorder_depth)
    )


def _decode_all(file: BinaryIO, count: int) -> tuple[np.ndarray, int, np.ndarray]:
    """Returns the packet of each frame, the depth of reordering, and which packets stand alone."""
    shown, is_intra = list[int](), np.zeros(count, bool)
    with ffmpeg.first_stream(file) as source, ffmpeg.failing_as("it is damaged"):
        context = source.codec_context

        def frames() -> Iterator[Any]:
            has_key = False
            for number, packet in enumerate(p for p in source.container.demux(source) if p.size):
                has_key |= packet.is_keyframe
                yield from _frames(context, packet, number, has_key)
            yield from context.decode(None)

        for frame in frames():
            if frame.is_corrupt or frame.pts is None:
                raise BadSample(f"it is damaged at frame {len(shown):,}")
            shown.append(frame.pts)
            is_intra[frame.pts] = _is_intra(frame)
        if len({*shown}) < len(shown):
            raise BadSample("one of its packets gives several frames; re-encode it")
        return np.array(shown), context.reorder_depth, is_intra


def _starts(shown: np.ndarray, ranks: np.ndarray, is_key: np.ndarray) -> np.ndarray:
    """Returns for each frame the last keyframe that is both stored and shown before it."""
    keys = np.union1d([0], np.flatnonzero(is_key))
    last = np.searchsorted(keys, shown, "right") - 1
    # In an open group of pictures, frames that precede their keyframe refer to the group before.
    return np.asarray(keys[np.maximum(last - (ranks[shown] < ranks[keys[last]]), 0)])


def _times(stamps: np.ndarray, tick: float, rate: float) -> np.ndarray:
    """Returns microseconds from the first frame. Without usable stamps, the rate is constant."""
    ordered = np.sort(stamps)
    if ordered[0] == _NO_TIME or not np.diff(ordered).all():
        return np.rint(np.arange(len(stamps)) * float(1e6 / rate))
    return np.rint((ordered - ordered[0]) * tick)
