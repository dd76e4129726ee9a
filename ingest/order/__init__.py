"""Positions to sample ids and ranks, and the cursor. Pure functions of the seed."""
