"""Exact frames of a video: an index of its packets, and a decoder that follows that index."""

from actors.codecs.video.decoder import Clip, byte_range
from actors.codecs.video.index import VideoIndex
from actors.codecs.video.indexing import make_index
