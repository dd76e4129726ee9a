"""Photographs as phones save them."""

import base64
import sys

import numpy as np
import pytest

from actors.blocks.failures import BadRecipe, BadSample
from actors.codecs.strict import decode_strictly

# Written by pillow-heif: 96×64, with a red top left quarter, a blue lower half, and orientation 6.
TURNED = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAaFtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAADRpbG9jAAAAAERAAAIAAQAAAAABxQABAAAAAAAAAMsAAgAAAAACkAABAAAAAAAAACQAAAA4aWluZgAAAAAA"
    "AgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAAA4GlwcnAAAADA"
    "aXBjbwAAAHhodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAr"
    "QgEBA3AAAAMAkAAAAwAAAwAeoDCBBZbqSSmubgIaDAgAAAMAyAAAAwAIQGIAAQAHRAHBcrAiQAAAABNjb2xybmNseAAB"
    "AA0ABoAAAAAUaXNwZQAAAAAAAABgAAAAQAAAABBwaXhpAAAAAAMICAgAAAAJaXJvdAMAAAAYaXBtYQAAAAAAAAABAAEF"
    "gQIDBIUAAAAaaXJlZgAAAAAAAAAOY2RzYwACAAEAAQAAAPdtZGF0AAAAxygBrwngx5E2oj//+9F9//7cx6H+tasDzJ5/"
    "/qCpFfiDkf+oCBstxVXjI7mnX4nLfwWVuhQFQNGSvS91ztRFgkwA6G10hyInRSLa9AuMHjBGeX8jgT255610+Wrdv38V"
    "NHf6xGNkc1ZNVWLf/+o3Zx/S6v//vnisWpY21S2Sg9sa03iUA2tRGRD9athqnzlQelW5gRm/Q165+xsH5/+fDEt2pBzN"
    "hTlqSkke3oLRYwDFoQY3YC0aUu3P2X2lZHKQNAvoNMA3w4AAAAAGRXhpZgAATU0AKgAAAAgAAQESAAMAAAABAAYAAAAA"
    "AAA="
)


def test_it_is_turned_upright_once():
    image = decode_strictly(memoryview(TURNED))
    expected = np.zeros((64, 96, 3))
    expected[:32, :48, 0] = expected[32:, :, 2] = 255
    assert image.format == "HEIC"
    assert np.abs(image.pixels - np.rot90(expected, -1)).mean() < 3


@pytest.mark.parametrize("length", [30, 300, len(TURNED) - 40])
def test_a_file_that_is_cut_short(length):
    with pytest.raises(BadSample):
        decode_strictly(TURNED[:length])


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(BadRecipe, match=r"ray-ingest\[heic\]"):
        decode_strictly(TURNED)
