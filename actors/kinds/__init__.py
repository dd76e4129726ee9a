"""The kinds of field. Each says how it decodes, follows geometry, pads and collates."""

from actors.kinds.any_size import ImageOfAnySize, PixelMask
from actors.kinds.base import (
    ArrayLibrary,
    Attached,
    Coefficients,
    Content,
    FieldRows,
    Kind,
    Media,
    RawArray,
    Settings,
)
from actors.kinds.boxes import Boxes
from actors.kinds.classes import Label
from actors.kinds.image import Image
from actors.kinds.keypoints import Keypoints
from actors.kinds.label_map import LabelMap
from actors.kinds.masks import Masks
from actors.kinds.objects import BoxLabels, Crowd
from actors.kinds.placement import OriginalSize, ToOriginal
from actors.kinds.plain import CaseName, Numbers, Text
from actors.kinds.ragged import Ragged
from actors.kinds.vector import Vector
from actors.kinds.video import Video
from actors.kinds.volume import Volume
from actors.kinds.volume_labels import VolumeLabels
