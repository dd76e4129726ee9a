"""Writes a small dataset for the demo: pieces of photographs, in one class folder for each.

The photographs come with scikit-image, and are CC0 or in the public domain. They are by NASA,
SpaceX, Stefan van der Walt, Rachel Michetti and CC0Textures.
"""

import sys
from importlib.metadata import distribution
from itertools import product
from pathlib import Path

from PIL import Image

PHOTOS = {
    "astronaut": "astronaut.png",
    "bricks": "brick.png",
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "gravel": "gravel.png",
    "rocket": "rocket.jpg",
}
GRID = 5

for name, file in PHOTOS.items():
    photo = Image.open(distribution("scikit-image").locate_file(f"skimage/data/{file}"))
    width, height = photo.width // GRID, photo.height // GRID
    (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
    for row, column in product(range(GRID), repeat=2):
        area = column * width, row * height, (column + 1) * width, (row + 1) * height
        photo.crop(area).save(folder / f"{row}-{column}.jpg", quality=90)
