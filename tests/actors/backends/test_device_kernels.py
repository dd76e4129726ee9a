"""Each kernel of each back end against the `cpu` back end's, on images of unequal sizes."""

import numpy as np
import pytest

from actors import operations as op
from actors.backends import cpu
from tests.support.chains import (
    FOR_IMAGES,
    FOR_VOLUMES,
    drawing,
    encoded,
    made,
    patches,
    small_files,
    small_volumes,
)


@pytest.fixture
def files(data):
    return small_files(data)


@pytest.fixture
def volumes():
    return small_volumes()


def errors(cells, draw, on):
    pairs = zip(made(cells, draw, on), made(cells, draw), strict=True)
    return [np.abs(found.reshape(right.shape) - right.astype(float)) for found, right in pairs]


def test_every_operation_is_compared():
    hosts = {op.WeightedSum, op.Paste, op.Recompress}
    assert {*cpu.KERNELS} - {*FOR_IMAGES, *FOR_VOLUMES} == hosts


@pytest.mark.parametrize("kind", FOR_IMAGES, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("channels", [3, 1])
def test_an_image_kernel_agrees_with_the_hosts(files, on, kind, channels):
    def draw(key, canvas):
        yield from [op.Grey(1)] * (channels == 1)
        yield from drawing([FOR_IMAGES[kind]])(key, canvas)

    # A GPU's decoder may differ by a level, which these turn into many.
    is_steep = kind in (op.Solarize, op.Posterize, op.Equalize, op.EqualizeGrey, op.Autocontrast)
    found = [error.mean() for error in errors(files, draw, on)]
    assert max(found[1::2]) < 1
    assert max(found) < 2 or (is_steep and on[1] != "cpu")


@pytest.mark.parametrize("kind", FOR_VOLUMES, ids=lambda kind: kind.__name__)
def test_a_volume_kernel_agrees_with_the_hosts(volumes, on, kind):
    assert max(error.max() for error in errors(volumes, drawing([FOR_VOLUMES[kind]]), on)) < 1e-4


def test_crops_flips_and_borders_in_any_order_are_exact(files, on):
    draw = drawing([FOR_IMAGES[kind] for kind in (op.Crop, op.Flip, op.PadBy)], length=6)
    assert not any(error.any() for error in errors(files[1::2] * 4, draw, on))


def test_crops_and_flips_around_resizes_keep_their_places(files, on):
    draw = drawing([FOR_IMAGES[kind] for kind in (op.Crop, op.Flip, op.ResizeTo)], length=5)
    assert max(error.mean() for error in errors(files * 3, draw, on)) < 2


@pytest.mark.parametrize("kind", FOR_IMAGES, ids=lambda kind: kind.__name__)
def test_single_pixels_and_lines_go_through_every_kernel(on, kind):
    sizes = [(1, 1), (1, 30), (30, 1), (2, 3), (3, 300)]
    ramps = [np.linspace(60, 200, 3 * h * w).reshape(h, w, 3).astype(np.uint8) for h, w in sizes]
    draw = drawing([FOR_IMAGES[kind]])
    assert max(e.mean() for e in errors([encoded(ramp, "PNG") for ramp in ramps], draw, on)) < 2


def test_an_image_does_not_depend_on_its_batch(files, on):
    draw = drawing(FOR_IMAGES.values(), length=6)
    together = made(files * 2, draw, on)
    for rows in [[row] for row in range(0, 48, 3)] + [range(47, 0, -2)]:
        apart = made([files[row % 24] for row in rows], draw, on, keys=rows)
        assert all(np.array_equal(one, together[row]) for row, one in zip(rows, apart, strict=True))


def test_a_volume_does_not_depend_on_its_batch(volumes, on):
    together = made(volumes, patches, on)
    assert max(error.max() for error in errors(volumes, patches, on)) < 1e-4
    for row, volume in enumerate(volumes):
        assert np.array_equal(made([volume], patches, on, keys=[row])[0], together[row])
