"""The order of the samples, as pure functions of the seed, and the cursor that moves in it."""
