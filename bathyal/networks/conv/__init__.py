"""Faster implementations of a torso's convolutions."""
