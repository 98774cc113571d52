"""Compiled kernels and captured torch calls."""
