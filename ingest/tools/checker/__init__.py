"""Decodes every sample of a dataset strictly, and reports what is wrong."""
