"""Sources whose samples are videos."""
