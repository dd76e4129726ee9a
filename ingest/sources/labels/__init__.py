"""Turns the columns and annotations of a dataset into labels."""
