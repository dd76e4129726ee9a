"""What a reading task prepares for a device: each sample's operations, as Arrow columns.

Nothing here imports torch, so that the tasks start quickly, on nodes without a GPU.
"""
