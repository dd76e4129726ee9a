"""The benchmarks that `make gpu` runs."""
