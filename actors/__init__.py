"""Pixels: concrete operations, the back ends that execute them, and the block worker.

Private to ingest. Nothing here imports Ray or draws a random number.
"""
