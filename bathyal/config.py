"""The typed settings of a run. `make docs` generates docs/settings.md from field docstrings."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import date, time
from enum import Enum
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from bathyal.errors import InputError

_LABEL_TOKEN = (
    r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"  # Kubernetes label syntax, which Ray follows
)
_TOML_SCALARS = (int, float, str, date, time)

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Period = Annotated[int, Field(ge=0, le=10**9)]
Probability = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Limit = Annotated[float, Field(gt=0)]  # inf disables the limit
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
KeyPath = list[str | int]
WeightsChoice = Literal["best", "last"]
Rule = Literal["mean", "vote"] | int  # how heads select an action; an int is a head index


def parse_rule(value: Any, name: str = "policy") -> Rule:
    if str(value).isdecimal():
        return int(value)
    if value not in ("mean", "vote"):
        raise InputError(f"{name} must be mean, vote or a head index from 0, got {value!r}")
    return value


def copy_containers(
    value: Any,
    is_tuple: Callable[[KeyPath, object], bool] = lambda _, value: isinstance(value, tuple),
    path: tuple[str | int, ...] = (),
) -> Any:
    """Deep-copy `env.kwargs`. Raises InputError for values that do not round-trip through TOML."""
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: copy_containers(item, is_tuple, (*path, key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        items = [copy_containers(item, is_tuple, (*path, i)) for i, item in enumerate(value)]
        return tuple(items) if is_tuple(list(path), value) else items
    if isinstance(value, _TOML_SCALARS) and not isinstance(value, Enum):
        return value
    key = ".".join(map(str, ("env.kwargs", *path)))
    raise InputError(f"{key} must fit in TOML, got {value!r:.80}; use an env factory")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    @field_validator("*", mode="before")
    @classmethod
    def _reject_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise PydanticCustomError("bool", "is not a boolean setting")
        return value


class EnvConfig(Section):
    id: str
    """`--env`. A Gymnasium id, or `module:Id`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the environment, such as `env.kwargs.size`."""
    protocol: str | None = None
    """Atari protocol: `sticky`, `noop` or `sticky-noop`. It is resolved to `env.kwargs`."""
    action_repeat: Annotated[int, Field(ge=1, le=1000)] = 1
    """Number of steps for which each action is repeated. They count as one env step. Not available
    on Atari."""
    frame_stack: Annotated[int, Field(ge=1, le=64)] = 1
    """Number of consecutive observations to stack. Not available on Atari."""
    single_instance: bool = False
    """Limits every command to one env instance at a time, as a robot or a fixed port requires."""
    tuple_kwargs: list[KeyPath] | None = None
    """Set automatically: the paths of tuples within `env.kwargs`, which TOML stores as lists."""

    @model_validator(mode="before")
    @classmethod
    def _restore_tuples(cls, fields: Any) -> Any:
        if not (
            isinstance(fields, dict) and isinstance(paths := fields.get("tuple_kwargs") or [], list)
        ):
            return fields
        tuple_paths: list[KeyPath] = []

        def is_tuple(path: KeyPath, value: object) -> bool:
            if result := isinstance(value, tuple) or path in paths:
                tuple_paths.append(path)
            return result

        kwargs = copy_containers(fields.get("kwargs", {}), is_tuple)
        return fields | {"kwargs": kwargs, "tuple_kwargs": tuple_paths or None}


class AgentConfig(Section):
    """Settings common to all agents. Each agent's `Settings` class extends them."""

    name: str = "bsp"
    """`--agent`. The name of a built-in agent, or the import path of an agent class."""
    discount: Probability = 0.99
    """Discount factor (gamma)."""
    n_step: Annotated[int, Field(ge=1, le=255)] = 3
    """Number of steps in an n-step return."""
    reward_clip: Limit = math.inf
    """Clips training rewards to this magnitude; 1 on Atari. Logged returns are not clipped."""
    reward_scaling: Literal["auto", "shrink"] = "shrink"
    """`shrink` divides rewards by the largest magnitude observed, if it exceeds 1. `auto`
    normalises rewards of any magnitude."""
    calibration_steps: Annotated[int, Field(ge=0, le=10_000)] = 512
    """Number of random steps, limited to 20 s, used to calibrate the input and prior scales. They
    are neither stored nor counted. 0 skips calibration."""


class ActorsConfig(Section):
    count: Natural = 0
    """`--actors`. Number of Ray actors; 0 selects the serial runtime. If unset, it is derived from
    the task and machine."""
    device: Device = "auto"
    """Inference device of the actors: `cpu`, `cuda` or `cuda:N`. `auto` is the CPU, except that
    with image observations the serial actor, and multi-threaded actors on a private Ray instance,
    use the learner's device."""
    threads: Annotated[int, Field(ge=1, le=256)] = 1
    """Atari emulator threads per Ray actor. The serial runtime uses every core."""
    envs: Annotated[int, Field(ge=1, le=4096)] = 4
    """Environments per actor."""
    chunk_steps: Annotated[int, Field(ge=1, le=10_000)] = 16
    """Steps per env in a chunk. An actor loads new weights between chunks."""
    count_rooms: bool = True
    """Counts visited rooms on Montezuma's Revenge, Pitfall and Private Eye, using a slower,
    single-threaded emulator. Off when the GPU defaults give actors several threads."""


class ReplayConfig(Section):
    capacity: Count = 1_000_000
    """Maximum number of rows, summed over shards. Without `--address`, the default shrinks to fit
    half of the memory, and a resumed run keeps its previous capacity. An explicit value that does
    not fit is an error."""
    shards: Annotated[int, Field(ge=1, le=1024)] = 1
    """Number of replay shards. On Ray, each is a process."""
    warmup: Count = 1000
    """Number of rows stored before learning starts. At most `replay.capacity`."""
    samples_per_insert: Limit = 32.0
    """Target ratio of sampled rows to inserted rows. `inf` disables rate limiting."""
    slack: Natural = 0
    """Env steps by which actors may run ahead of `replay.samples_per_insert`. If unset, one chunk
    per Ray actor."""
    priority_exponent: Annotated[float, Field(ge=0, le=2)] = 0.6
    """Prioritization exponent (alpha). 0 samples uniformly."""
    importance_exponent: Probability = 1.0
    """Importance sampling exponent (beta). 1 fully corrects the bias of prioritized sampling; 0
    disables importance weights."""

    @model_validator(mode="after")
    def _validate_capacity(self) -> Self:
        for name, value in (("warmup", self.warmup), ("shards", self.shards)):
            if value > self.capacity:
                raise ValueError(
                    f"replay.{name} ({value}) is above replay.capacity ({self.capacity})"
                )
        return self


class LearnerConfig(Section):
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 128
    """Rows per gradient update."""
    device: Device = "auto"
    """Learner device: `cpu`, `cuda` or `cuda:N`. `auto` is CUDA if torch can use a GPU, except for
    tables and for `mlp` networks with fewer than 250,000 weights."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Precision of a shared torso: `fp32` or `bf16`. `auto` selects bf16 if the hardware supports
    it."""
    learning_rate: Positive = 1e-3
    """Adam's learning rate."""
    adam_epsilon: Positive = 1e-8
    """Adam's epsilon. Larger values reduce the step size where gradients are small."""
    max_grad_norm: Limit = math.inf
    """Clips the gradient to this global norm."""
    target_period: Natural = 100
    """Updates between copies to the target network. 0 disables the target network."""
    publish_period: Count = 32
    """Maximum number of updates between two published versions of the weights."""
    batches_per_draw: Annotated[int, Field(ge=1, le=256)] = 4
    """Batches fetched per shard call. Higher values are faster but use staler priorities. If unset,
    enough batches for 512 rows (up to 2,048 for small observations on Ray), and at most 16."""
    fast_paths: bool = True
    """If false, the learner and actors run eager torch, without graph capture or custom kernels."""


class CheckpointConfig(Section):
    every_seconds: NonNegative = 60.0
    """Maximum interval between checkpoints. Intervals are shorter early in a run: it saves at 15 s,
    30 s, 60 s and so on. 0 saves only at the end."""
    every_steps: Natural = 0
    """Also saves at each multiple of this many env steps. 0 disables this."""
    keep: Count = 2
    """Number of checkpoints to keep. With 1, there is no fallback if it is damaged."""
    start_from: Annotated[str, Field(min_length=1)] | None = None
    """`--from`. A run or weights file to warm-start from."""
    start_weights: WeightsChoice | None = None
    """`--weights`. Selects the `best` or `last` weights of `checkpoint.start_from`. If unset, those
    that `bathyal.load` selects."""


class EvalConfig(Section):
    every_steps: Natural = 0
    """Evaluates at each multiple of this many env steps, rounded up to a multiple of `actors.envs`;
    10,000 if `stop.mean_return` is set. 0 disables this. Setting `eval.every_seconds` or
    `eval.every_episodes` removes an inherited value. If evaluation is enabled, the final weights
    are also evaluated."""
    every_seconds: NonNegative = 0.0
    """Also evaluates after this many seconds without an evaluation. Which weights are evaluated,
    and so which are the best, then depends on the machine's speed."""
    every_episodes: Natural = 0
    """Also evaluates at each multiple of this many training episodes."""
    episodes: Count = 10
    """Episodes per evaluation."""
    max_steps: Count = 27_000
    """Step limit of an evaluation episode."""
    max_seconds: Limit = math.inf
    """Time limit of an evaluation episode. It applies only after 1,000 steps, and logs a notice."""
    policy: Rule = "mean"
    """Action selection in evaluation: the heads' `mean`, their `vote`, or a head index."""
    background: bool = True
    """Evaluates in a separate process, if more than one core is available."""

    @field_validator("policy", mode="before")
    @classmethod
    def _parse_policy(cls, value: Any) -> Rule:
        return parse_rule(value, "eval.policy")

    @property
    def is_enabled(self) -> bool:
        return bool(self.every_steps or self.every_seconds or self.every_episodes)


class StopConfig(Section):
    steps: Count | None = None
    """`--steps`. Env step budget. A run may exceed it by fewer than `actors.envs` steps, since an
    actor's envs step together."""
    episodes: Count | None = None
    """`--episodes`. Training episode budget."""
    seconds: Positive | None = None
    """`--seconds`. Time budget, counted from the first env step. It excludes the final checkpoint
    and evaluation."""
    when_solved: bool = False
    """Stops the run once the task is solved. True if `stop.mean_return` is set."""
    mean_return: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """The task is solved when an evaluation's mean return reaches this value. If unset, only Deep
    Sea has a solved criterion."""


class ClusterConfig(Section):
    timeout_seconds: Positive = 30.0
    """Timeout for a call to a running worker or to the cluster. It also limits one env step,
    including in the serial runtime."""
    startup_seconds: Positive = 120.0
    """Timeout for a worker's imports and compilation, and for creating an env."""
    room_seconds: Positive | None = None
    """Timeout for cluster resources to become available for the learner, a shard or at least one
    actor. If unset, `timeout_seconds` at startup and `startup_seconds` afterwards."""
    reliable_nodes: str | None = None
    """A Ray node label, `KEY=VALUE`. The learner and shards are placed only on nodes with this
    label."""

    @field_validator("reliable_nodes")
    @classmethod
    def _validate_label(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(
            rf"([a-z0-9.-]+/)?{_LABEL_TOKEN}={_LABEL_TOKEN}", text
        ):
            raise ValueError(f"cluster.reliable_nodes takes a label, KEY=VALUE; got {text!r}")
        return text


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """`--seed`. Seed for the networks, the environments and sampling."""
    env: EnvConfig
    agent: SerializeAsAny[AgentConfig]
    actors: ActorsConfig = ActorsConfig()
    replay: ReplayConfig = ReplayConfig()
    learner: LearnerConfig = LearnerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    stop: StopConfig = StopConfig()
    cluster: ClusterConfig = ClusterConfig()

    @model_validator(mode="after")
    def _validate_solved_criterion(self) -> Self:
        if self.stop.mean_return is not None and not self.eval.is_enabled:
            raise ValueError(
                "stop.mean_return needs evaluations: set eval.every_steps or eval.every_episodes"
            )
        return self

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


def flatten_settings(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting as (dotted key, value)."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
