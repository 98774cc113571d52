"""Networks that compute all K heads in one batched pass."""
