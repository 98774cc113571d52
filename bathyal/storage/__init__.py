"""Directories, buckets and their locks."""
