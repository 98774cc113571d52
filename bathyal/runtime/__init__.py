"""The runtime protocol, the serial runtime and the evaluator."""
