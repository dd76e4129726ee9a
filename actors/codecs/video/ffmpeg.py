"""Opens videos with PyAV, which is an extra and is imported only when a video is opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO

from actors.blocks.failures import BadRecipe, BadSample

MOST_PIXELS = 8192 * 4320
CODECS = "h264", "hevc", "vp9", "av1", "mpeg4", "vp8", "mpeg2video", "mjpeg", "prores"
_CONTAINERS = "MP4, MOV, MKV, WebM, AVI or MPEG-TS"
# Without these lists, a playlist with a video's name would make FFmpeg open other files.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts", "protocol_whitelist": "none"}


@cache
def pyav() -> Any:
    try:
        import av
    except ModuleNotFoundError:
        raise BadRecipe("every node needs PyAV: pip install 'ray-ingest[video]'") from None
    return av


@contextmanager
def failing_as(reason: str) -> Iterator[None]:
    """Turns FFmpeg's errors into a bad sample."""
    try:
        yield
    except pyav().FFmpegError as error:
        raise BadSample(f"{reason}: {error.strerror}") from None


@contextmanager
def first_stream(file: BinaryIO) -> Iterator[Any]:
    """Opens the file's first video stream that is no cover picture, with a strict decoder."""
    av = pyav()
    file.seek(0)
    head = file.read(12)
    file.seek(0)
    with failing_as(f"it is no {_CONTAINERS} file that can be read (it starts with {head!r})"):
        limit = {"max_pixels": str(MOST_PIXELS)}
        container = av.open(
            file, "r", options=limit, container_options=_OPTIONS, metadata_errors="replace"
        )
    with container:
        cover = av.stream.Disposition.attached_pic
        stream = next((s for s in container.streams.video if not s.disposition & cover), None)
        if stream is None:
            raise BadSample("it has no video stream")
        context = stream.codec_context
        if (codec := context.codec.canonical_name if context else "unknown") not in CODECS:
            raise BadSample(f"its codec is {codec}, and not one of {', '.join(CODECS)}")
        check_frame_size(context.height, context.width)
        make_strict(context)
        yield stream


def make_strict(context: Any) -> None:
    """Makes a decoder report damage, and keeps it to one core."""
    context.thread_count = 1
    # H.264 marks damaged frames, and would take a start in an open group of pictures for an error.
    checks = "crccheck" if context.name == "h264" else "crccheck+explode"
    context.options = {"err_detect": checks, "max_pixels": str(MOST_PIXELS)}


def check_frame_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise BadSample(f"its frames of {width}×{height} pixels are over the limit of 8192×4320")


def decoder_bytes(height: int, width: int) -> int:
    """Estimates a decoder's memory, most of which holds reference frames."""
    return 24 * height * width
