"""Environments: their spaces, the adapter to an agent, batched stepping and built-in tasks."""
