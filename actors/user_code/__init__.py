"""Runs the user's own functions: calls them, seeds their generators and reloads their modules."""
