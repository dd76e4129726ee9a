"""The ways of reading samples that several formats share."""
