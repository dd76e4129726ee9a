"""A video's index: all that a decoder must know to start anywhere, without the file's header."""

from typing import Self

import msgspec
import numpy as np
import pyarrow as pa

VERSION = 1
"""The version of the format. Raise it whenever an index would come out differently."""
_PAGE_ROWS = 2048
_CODEC = pa.Codec("zstd", 3)


class PagedColumns(msgspec.Struct, array_like=True):
    """Three columns of integers, compressed in pages, so that a clip unpacks only a few."""

    rows: int
    pages: list[memoryview]

    @classmethod
    def of(cls, *columns: np.ndarray) -> Self:
        values, pages = np.array(columns, "<i8"), []
        for at in range(0, values.shape[1], _PAGE_ROWS):
            steps = np.diff(values[:, at : at + _PAGE_ROWS], prepend=0).astype("<i8")
            planes = steps.view(np.uint8).reshape(3, -1, 8).transpose(0, 2, 1)
            pages.append(memoryview(_CODEC.compress(planes.tobytes(), asbytes=True)))
        return cls(values.shape[1], pages)

    def between(self, start: int, stop: int) -> np.ndarray:
        """Returns the three columns of these rows."""
        first = start // _PAGE_ROWS
        pages = np.hstack([*map(self.page, range(first, (stop - 1) // _PAGE_ROWS + 1))])
        return pages[:, start - first * _PAGE_ROWS :][:, : stop - start]

    def page(self, number: int) -> np.ndarray:
        rows = min(_PAGE_ROWS, self.rows - number * _PAGE_ROWS)
        planes = np.frombuffer(_CODEC.decompress(self.pages[number], 24 * rows), np.uint8)
        steps = planes.reshape(3, 8, rows).transpose(0, 2, 1).copy().view("<i8")
        return steps[..., 0].cumsum(1)


class FrameTimes:
    """When each frame is shown, in microseconds from the first. Pages are unpacked as needed."""

    def __init__(self, frames: PagedColumns) -> None:
        self._frames, self._pages = frames, dict[int, np.ndarray]()

    def __len__(self) -> int:
        return self._frames.rows

    def __getitem__(self, frame: int) -> int:
        number, row = divmod(frame, _PAGE_ROWS)
        if number not in self._pages:
            self._pages[number] = self._frames.page(number)[2]
        return int(self._pages[number][row])


class VideoStream(msgspec.Struct, array_like=True):
    """What the container says about the packets."""

    codec: str
    """The name of FFmpeg's decoder."""
    codec_tag: str
    extradata: bytes
    stored_sides: tuple[int, int]
    reorder_depth: int
    colour: tuple[int, int]
    """FFmpeg's numbers for the matrix and the range."""
    square_width: int
    """The width at which the stored pixels are square."""
    turn: tuple[bool, bool, bool]
    """Whether an upright frame is transposed, then flipped down, then flipped across."""
    transport: tuple[int, int] | None
    """The stream's id and the size of a transport packet, in MPEG-TS."""

    @property
    def format(self) -> str:
        """The name of the coding. It is the decoder's name, except for AV1."""
        return self.codec.replace("libdav1d", "av1")


class VideoIndex(msgspec.Struct, array_like=True):
    version: int
    stream: VideoStream
    packets: PagedColumns
    """In decoding order: the offset, the size, and whether no other packet depends on it."""
    frames: PagedColumns
    """In the order shown: the packet, the packet at which decoding must start, and the time."""
    size: int
    """The size of the file in bytes."""

    @classmethod
    def parse(cls, data: bytes | memoryview) -> "VideoIndex":
        return _decode(data)

    def serialised(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @property
    def sides(self) -> tuple[int, int]:
        """The height and width of an upright frame."""
        height = self.stream.stored_sides[0]
        width = self.stream.square_width
        return (width, height) if self.stream.turn[0] else (height, width)


_decode = msgspec.msgpack.Decoder(VideoIndex).decode
