"""Time per stage of a run, and the setting that would relieve the bottleneck."""

import math
from collections import defaultdict

from bathyal.config import Config
from bathyal.utils.timing import Seconds

_MIN_SECONDS = 2
_MIN_BUSY_FRACTION = 0.6  # if no worker is busier than this, they are waiting for each other

_ACTOR_ADVICE = "raise --actors if cores are free"

# Stage -> (description, advice for the serial runtime, advice for the Ray runtime).
_ACTOR_STAGES = {
    "env": ("stepping environments", _ACTOR_ADVICE, _ACTOR_ADVICE),
    "policy": ("choosing actions", "raise actors.envs", f"raise actors.envs, or {_ACTOR_ADVICE}"),
    "chunk": ("packing chunks", "raise actors.chunk_steps", "raise actors.chunk_steps"),
    "insert": ("storing chunks", "raise actors.chunk_steps", "raise replay.shards"),
    "weights": ("loading weights", "raise actors.chunk_steps", "raise actors.chunk_steps"),
}
_UPDATE_ADVICE = "lower replay.samples_per_insert or raise learner.batch_size"
_SAMPLE_ADVICE = "raise learner.batches_per_draw"
_LEARNER_STAGES = {
    "update": ("updating the networks", _UPDATE_ADVICE, _UPDATE_ADVICE),
    "sample": ("sampling batches", _SAMPLE_ADVICE, f"{_SAMPLE_ADVICE} or replay.shards"),
    "publish": ("publishing weights", "", "raise learner.publish_period or actors.chunk_steps"),
}
_CHECKPOINT_ADVICE = "raise checkpoint.every_seconds or checkpoint.every_steps"
_DRIVER_STAGES = {
    "checkpoint": ("saving", _CHECKPOINT_ADVICE, _CHECKPOINT_ADVICE),
    "evaluate": ("evaluating", "raise eval.every_steps or eval.every_seconds", ""),
}
_STAGES = _ACTOR_STAGES | _LEARNER_STAGES | _DRIVER_STAGES


class StageTimes:
    """Stage times accumulated from `since`, a time in seconds on the run's clock."""

    def __init__(self, config: Config, start_seconds: float) -> None:
        self._actor_count = config.actors.count
        self._is_ratio_unlimited = math.isinf(config.replay.samples_per_insert)
        self._start_seconds = start_seconds
        self._seconds: Seconds = defaultdict(float)

    def add_seconds(self, seconds: Seconds) -> None:
        for stage, stage_seconds in seconds.items():
            self._seconds[stage] += stage_seconds

    def compute_fractions(self, now: float) -> dict[str, float]:
        """Return each stage's fraction of its process's time; for actors, the mean over them."""
        if now <= self._start_seconds:
            return {}
        process_counts = dict.fromkeys(_ACTOR_STAGES, max(1, self._actor_count))
        return {
            stage: min(
                1.0,
                self._seconds[stage] / process_counts.get(stage, 1) / (now - self._start_seconds),
            )
            for stage in _STAGES
        }

    def describe_bottleneck(self, now: float) -> str | None:
        fractions = self.compute_fractions(now)
        if now - self._start_seconds < _MIN_SECONDS:
            return None
        stages_by_worker = {"the learner": _LEARNER_STAGES, "the actors": _ACTOR_STAGES}
        stages_by_worker["the driver"] = _DRIVER_STAGES
        busy_fractions = {
            name: min(1.0, sum(map(fractions.__getitem__, stages_by_worker[name])))
            for name in stages_by_worker
        }
        busiest_worker = max(busy_fractions, key=busy_fractions.__getitem__)
        if self._actor_count and busy_fractions[busiest_worker] < _MIN_BUSY_FRACTION:
            return (
                "Limited by synchronization: the learner was busy "
                f"{busy_fractions['the learner']:.0%} of the time and the actors "
                f"{busy_fractions['the actors']:.0%}. To go faster, raise replay.slack "
                "or actors.chunk_steps, or try --actors 0."
            )
        stage = max(stages_by_worker[busiest_worker], key=fractions.__getitem__)
        description, serial_advice, ray_advice = _STAGES[stage]
        advice = ray_advice if self._actor_count else serial_advice
        # The learner would fill any saved time with more updates.
        if self._is_ratio_unlimited and stage in _LEARNER_STAGES:
            advice = "set a finite replay.samples_per_insert"
        summary = f"{description} took {fractions[stage]:.0%} of the time"
        return f"Limited by {busiest_worker}: {summary}. To go faster, {advice}."
