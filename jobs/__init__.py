"""The `ingest` command: one module per subcommand. Only its flags are public."""
