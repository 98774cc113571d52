"""Names of the top-level files in a run directory."""

CONFIG = "config.toml"
SUMMARY = "summary.json"
EPISODES = "episodes.csv"
METRICS = "metrics.jsonl"
FAILURES = "failures.jsonl"
VISITS_CSV = "visits.csv"

SWEEP = "sweep.json"  # marks a sweep directory, whose table and figures Bathyal may overwrite
