"""Concrete operations, such as this crop or that factor. They hold no randomness."""

from actors.operations.base import Canvas, Draw, Follower, Geometry, Operation, Partner, PickFrames
from actors.operations.colour import (
    GREY_WEIGHTS,
    Autocontrast,
    Blur,
    Brightness,
    ChannelContrast,
    Contrast,
    Equalize,
    EqualizeGrey,
    Erase,
    Grey,
    HsvSaturation,
    Hue,
    Posterize,
    Saturation,
    Sharpness,
    Solarize,
)
from actors.operations.effects import (
    Displace,
    LiftShadows,
    Permute,
    Perspective,
    PixelNoise,
    Recompress,
    Rgb,
    WeightedSum,
)
from actors.operations.geometry import (
    Affine,
    BicubicAffine,
    Colour,
    Crop,
    Deform,
    Flip,
    PadBy,
    ResizeTo,
    Rotate,
)
from actors.operations.host import Fork, UserFunction
from actors.operations.mappings import Border, Kernel, Sides
from actors.operations.paste import Paste
from actors.operations.timeline import Timeline
from actors.operations.volumes import Intensity, Mirror, Noise, Smooth, Window, Zoom
