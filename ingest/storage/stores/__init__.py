"""The stores that a URI can name. Each module has a `connect`, from an address to a driver."""
