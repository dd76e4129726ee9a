"""The `cpu` back end's kernels that change colours. Each may overwrite its input."""

import cv2
import numpy as np

from actors import operations as op
from actors.blocks.failures import BadRecipe

_TO_GREY = np.array([op.GREY_WEIGHTS] * 3)
_IDENTITY = np.eye(3)
_LEVELS = np.arange(256, dtype=np.uint8)
_JUST_BELOW_360 = float(np.nextafter(np.float32(360), np.float32(0)))


def brightness(brightness: op.Brightness, image: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(_rgb(image), image, brightness.factor)


def contrast(contrast: op.Contrast, image: np.ndarray) -> np.ndarray:
    red, green, blue, _ = cv2.sumElems(_rgb(image))
    to_red, to_green, to_blue = op.GREY_WEIGHTS
    mean = round((red * to_red + green * to_green + blue * to_blue) * 3 / image.size)
    return cv2.addWeighted(image, contrast.factor, image, 0, (1 - contrast.factor) * mean, image)


def channel_contrast(contrast: op.ChannelContrast, image: np.ndarray) -> np.ndarray:
    means = np.array(cv2.sumElems(_rgb(image))[:3]) * 3 / image.size
    affine = np.column_stack([contrast.factor * _IDENTITY, (1 - contrast.factor) * means])
    return cv2.transform(image, affine)


def saturation(saturation: op.Saturation, image: np.ndarray) -> np.ndarray:
    return cv2.transform(_rgb(image), _TO_GREY + saturation.factor * (_IDENTITY - _TO_GREY))


def hsv_saturation(saturation: op.HsvSaturation, image: np.ndarray) -> np.ndarray:
    """Scales each channel's distance below the largest, which keeps hue and value."""
    planes = cv2.split(_rgb(image))
    value = cv2.max(cv2.max(planes[0], planes[1]), planes[2])
    gaps = [cv2.subtract(value, plane) for plane in planes]
    spread = cv2.max(cv2.max(gaps[0], gaps[1]), gaps[2])
    wanted = cv2.min(value, cv2.convertScaleAbs(spread, alpha=saturation.factor))
    grown = (cv2.multiply(gap, wanted, dtype=cv2.CV_16U) for gap in gaps)
    spread = spread.astype(np.uint16)
    return cv2.merge([cv2.subtract(value, cv2.divide(g, spread).astype(np.uint8)) for g in grown])


def hue(hue: op.Hue, image: np.ndarray) -> np.ndarray:
    # In floats: 8-bit HSV has only 180 hues.
    hsv = cv2.cvtColor(_rgb(image).astype(np.float32), cv2.COLOR_RGB2HSV)
    turns = hue.turns - round(hue.turns)
    cv2.add(hsv, (360 * turns, 0, 0, 0), hsv)
    # `% 360` would take longer than all the rest. Only hues can lie outside 0 to 360.
    if turns > 0:
        hsv -= cv2.threshold(hsv, _JUST_BELOW_360, 360, cv2.THRESH_BINARY)[1]
    else:
        hsv += cv2.threshold(hsv, -1e-30, 360, cv2.THRESH_BINARY_INV)[1]
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


def grey(grey: op.Grey, image: np.ndarray) -> np.ndarray:
    levels = cv2.cvtColor(_rgb(image), cv2.COLOR_RGB2GRAY)
    return levels if grey.channels == 1 else cv2.cvtColor(levels, cv2.COLOR_GRAY2RGB)


def solarize(solarize: op.Solarize, image: np.ndarray) -> np.ndarray:
    return cv2.LUT(_rgb(image), np.where(solarize.threshold > _LEVELS, _LEVELS, 255 - _LEVELS))


def posterize(posterize: op.Posterize, image: np.ndarray) -> np.ndarray:
    return _rgb(image) & np.uint8(0xFF00 >> posterize.bits & 0xFF)


def autocontrast(autocontrast: op.Autocontrast, image: np.ndarray) -> np.ndarray:
    def stretched(plane: np.ndarray) -> np.ndarray:
        least, most, _, _ = cv2.minMaxLoc(plane)
        if least == most:
            return plane
        table = (_LEVELS - least) * 255 / (most - least)
        return cv2.LUT(plane, table.clip(0, 255).astype(np.uint8))

    return cv2.merge([*map(stretched, cv2.split(_rgb(image)))])


def equalize(equalize: op.Equalize, image: np.ndarray) -> np.ndarray:
    def spread(plane: np.ndarray) -> np.ndarray:
        counts = cv2.calcHist([plane], [0], None, [256], [0, 256]).ravel().astype(np.int64)
        if not (step := (plane.size - counts[counts > 0][-1]) // 255):
            return plane
        table = (counts.cumsum() - counts + step // 2) // step
        return cv2.LUT(plane, table.clip(0, 255).astype(np.uint8))

    return cv2.merge([*map(spread, cv2.split(_rgb(image)))])


def sharpness(sharpness: op.Sharpness, image: np.ndarray) -> np.ndarray:
    kernel = np.full((3, 3), (1 - sharpness.factor) / 13, np.float32)
    kernel[1, 1] = 5 * kernel[1, 1] + sharpness.factor
    result = cv2.filter2D(_rgb(image), -1, kernel)
    result[[0, -1]], result[:, [0, -1]] = image[[0, -1]], image[:, [0, -1]]
    return result


def equalize_grey(equalize: op.EqualizeGrey, image: np.ndarray) -> np.ndarray:
    levels = cv2.cvtColor(_rgb(image), cv2.COLOR_RGB2GRAY)
    below = np.cumsum(np.bincount(levels.ravel(), minlength=256))
    table = 255 * (below - below[below > 0][0]) / max(1, levels.size - 1)
    return cv2.cvtColor(cv2.LUT(levels, table.round().clip(0).astype(np.uint8)), cv2.COLOR_GRAY2RGB)


def _rgb(image: np.ndarray) -> np.ndarray:
    if image.dtype != np.uint8 or image.shape[2] != 3:
        raise BadRecipe(
            f"colour transforms need uint8 RGB or grey, not {image.dtype} with {image.shape[2]} "
            "channels; put them before the Map that made it, or change stored pixels in a Map"
        )
    return image
