"""A run's counters, accumulated over all actors and all resumptions."""

from typing import Literal

from pydantic import BaseModel, Field

RECENT_EPISODES = 100  # window size of `mean_return`
FULL_GAME_STEPS = 27_000  # Atari's limit of 108,000 frames
EXPLORATION_KEYS = {"first_reward_step", "states_visited", "rooms_visited"}  # also metric names
_MAX_UNEVALUATED_GROWTH = 1.25  # of learner_steps

Status = Literal["running", "finished", "solved", "stopped", "failed"]


class Summary(BaseModel):
    status: Status
    env_steps: int
    episodes: int
    learner_steps: int
    seconds: float
    steps_per_second: float | None  # after warm-up
    samples_per_insert: float | None  # after warm-up
    solved_at_episode: int | None
    best_eval_return: float | None
    first_reward_step: int | None = None
    collapsed_at_step: int | None = None
    states_visited: int | None = None
    rooms_visited: int | None = None
    evaluations: int = 0


class Progress(BaseModel):
    env_steps: int = 0
    episodes: int = 0
    successes: int = 0
    learner_steps: int = 0
    seconds: float = 0.0
    warm_steps: int = 0  # this field and the next three count from the end of warm-up
    warm_seconds: float = 0.0
    warm_inserts: int = 0
    samples: int = 0
    solved_at_episode: int | None = None
    evaluations: int = 0
    best_eval_return: float | None = None
    best_eval_settings: str | None = None  # from `describe_scoring`, for the best weights' score
    evaluated_learner_steps: int | None = None  # version of the last evaluated weights
    eval_step_multiple: int = 0  # the last multiple of eval.every_steps that was evaluated
    eval_episode_multiple: int = 0
    is_surveyed: bool = True  # exploration was monitored from step 0; the next five require it
    first_reward_step: int | None = None
    collapsed_at_step: int | None = None
    largest_spread: float = 0.0
    states_visited: int | None = None
    rooms_visited: int | None = None
    incarnations: int = 0  # number of actor starts, so that each new actor gets unused seeds
    marks: dict[int, int] = Field(default_factory=dict)  # last chunk sequence, by incarnation

    @property
    def is_best_stale(self) -> bool:
        """Whether the best weights have no score, or the last evaluation is too old."""
        if self.best_eval_return is None:  # older versions stored a NaN score as null
            return True
        evaluated_steps = self.evaluated_learner_steps
        return (
            evaluated_steps is not None
            and self.learner_steps > _MAX_UNEVALUATED_GROWTH * evaluated_steps
        )

    def make_summary(self, status: Status) -> Summary:
        return Summary(
            status=status,
            steps_per_second=self.warm_steps / self.warm_seconds if self.warm_seconds else None,
            samples_per_insert=self.samples / self.warm_inserts if self.warm_inserts else None,
            **self.model_dump(include=set(Summary.model_fields)),
        )
