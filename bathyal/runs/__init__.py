"""The run directory: logs, checkpoints and their formats."""
