"""Writes scikit-learn's 1,797 handwritten digits as train/ and val/ class folders, for the demo.

The images are from the UCI "Optical Recognition of Handwritten Digits" set (E. Alpaydin and
C. Kaynak, CC BY 4.0).
"""

import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

digits = load_digits()
for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
    folder = Path(sys.argv[1], "train" if number % 5 else "val", str(label))
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 255 / 16).round().astype("uint8")).save(folder / f"{number:04}.png")
