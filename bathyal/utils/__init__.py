"""Machine resources, seeding, timing, worker processes and user code."""
