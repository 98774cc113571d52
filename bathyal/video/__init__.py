"""`bathyal watch`: a video of a policy, with per-head Q-values beside the env's frame."""
