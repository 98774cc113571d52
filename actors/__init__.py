"""Actors step environments and pack the transitions into chunks."""
