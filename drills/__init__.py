"""Long checks of checkpoints and supervision. docs/clusters.md has their results."""
