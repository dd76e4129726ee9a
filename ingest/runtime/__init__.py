"""Ray: starting a cluster, finding one's rank, sizing the pool and running the plan."""
