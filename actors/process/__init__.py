"""What a worker's process keeps to: memory limits, the heartbeat, settings and threads."""
