"""Times Bathyal and its peers on the same workloads. See docs/performance.md."""
