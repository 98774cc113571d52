"""The learner computes new weights and priorities from sampled rows."""
