"""The executors that run on Ray, and what they need to know about the cluster."""
