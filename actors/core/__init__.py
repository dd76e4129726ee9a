"""The compiled core: its C sources, and the calls into it."""
