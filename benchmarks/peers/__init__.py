"""Benchmarks of peer libraries, run in a virtual environment built from requirements.txt."""
