"""Automatic augmentation, which picks among operations at random."""
