"""One file per format. Each states its evidence, and is one line of `registry.FORMATS`."""
