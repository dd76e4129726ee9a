"""A loader's faces for the frameworks."""
