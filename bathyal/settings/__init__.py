"""Merges layers of settings into one validated `Config`."""
