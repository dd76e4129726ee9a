"""The executor for one machine: worker processes that share memory with the rank."""
