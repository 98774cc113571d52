"""Sharded, prioritized replay. Imports neither torch nor Ray."""
