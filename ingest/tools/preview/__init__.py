"""Draws samples as training sees them."""
