"""A loader's faces: normalisation, layout and the array type of each framework."""
