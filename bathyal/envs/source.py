"""Resolves an id or a factory to a source that creates the env in any process."""

import re
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import ale_py
import gymnasium
from gymnasium.envs.registration import EnvSpec

from bathyal.config import EnvConfig, copy_containers
from bathyal.envs.atari import VARIANT_OPTIONS, AtariEnvBatch, resolve_atari_options
from bathyal.envs.atari_console import ROOM_BYTES, AtariConsole
from bathyal.envs.batch import EnvBatch, GymnasiumEnvBatch, MakeEnv
from bathyal.envs.instance import OLD_PACKAGE_MESSAGE, EnvInstance, seed_global_generators
from bathyal.envs.probe import probe_env
from bathyal.envs.task import Task
from bathyal.envs.traits import Traits
from bathyal.errors import InputError, log_notice

Factory = Callable[..., gymnasium.Env]
FACTORY_ID = "<factory>"  # stands for `env.id` in the settings of a run made from a factory

gymnasium.register_envs(ale_py)


@dataclass(frozen=True)
class EnvSource:
    """Holds the registered spec, not its id, so that actors need not register the env."""

    recipe: EnvSpec | Factory
    settings: EnvConfig
    counts_rooms: bool = False
    task: Task | None = None  # `probe_task` sets these two
    traits: Traits | None = None

    @property
    def kwargs(self) -> dict[str, Any]:
        return self.settings.kwargs

    @property
    def atari_game(self) -> str | None:
        if isinstance(self.recipe, EnvSpec) and _is_atari(self.recipe):
            return self.recipe.kwargs["game"]
        return None

    def make_batch(self, env_count: int, thread_count: int = 1) -> EnvBatch:
        game, is_variant = self.atari_game, self.kwargs.keys() & VARIANT_OPTIONS
        if game and not (is_variant or (self.counts_rooms and game in ROOM_BYTES)):
            return AtariEnvBatch(game, self.kwargs, env_count, thread_count)
        return self.make_gymnasium_batch(self.make_env, env_count)

    def make_gymnasium_batch(self, make_env: MakeEnv, env_count: int) -> GymnasiumEnvBatch:
        assert self.task and self.traits, "`inspect` comes first"
        return GymnasiumEnvBatch(
            make_env, env_count, self.task, self.traits, self.settings.single_instance
        )

    def make_env(self, **extra_kwargs: Any) -> gymnasium.Env:
        """Create the bare env. Only a registered env receives `extra_kwargs`."""
        kwargs = copy_containers(self.kwargs)  # an env may mutate its arguments
        try:
            if self.atari_game:
                return AtariConsole(self.atari_game, **kwargs)
            if isinstance(self.recipe, EnvSpec):
                return gymnasium.make(self.recipe, **kwargs | extra_kwargs)
            return self.recipe(**kwargs)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(self._describe_failure(error)) from error

    def probe_task(
        self, step_count: int = 0, stored: Task | None = None, is_warm_start: bool = False
    ) -> "EnvSource":
        """Return this source with its task, from `step_count` random steps of one copy."""
        is_new_run = is_warm_start or not stored
        if not self.atari_game:
            task, traits = probe_env(
                self.make_env, self.settings.frame_stack, step_count, stored, is_new_run
            )
            task = replace(task, action_repeat=self.settings.action_repeat)
            return replace(self, task=task, traits=traits)
        task, traits = probe_env(self.make_env, 1, 0, None, is_new_run)
        assert isinstance(self.recipe, EnvSpec)
        skips_frames = self.recipe.kwargs.get("frameskip") != 1
        task = replace(
            task,
            stack=1 if "obs_type" in self.kwargs else self.kwargs["stack_num"],
            screen_repeat=1 if skips_frames else self.kwargs["frameskip"],
            action_repeat=1,
        )
        return replace(self, task=task, traits=traits._replace(has_time_limit=True))

    def validate_copies(self) -> None:
        """Raise unless two distinct copies can exist at once."""
        with seed_global_generators(0), closing(EnvInstance(self.make_env)):
            EnvInstance(self.make_env).close()

    def adopt_task(self, stored: Task) -> "EnvSource":
        """Return this source with the `stored` task, if the spaces still match."""
        assert self.task
        if not self.task.has_spaces_of(stored):
            return self
        if self.task.masks_actions and not stored.masks_actions and not stored.is_probed:
            log_notice(
                "This run was trained without the env's action masks. Its actions now obey them, "
                "but its learning targets do not: to change that, start a new run with --from"
            )
            stored = replace(stored, mask_calls=self.task.mask_calls)
        return replace(self, task=replace(stored, screen_repeat=self.task.screen_repeat))

    def _describe_failure(self, error: BaseException) -> str:
        name = self.recipe.id if isinstance(self.recipe, EnvSpec) else "the environment"
        cause = f"{type(error).__name__}: {error}"
        if self.task and not self.settings.single_instance:
            return (
                f"cannot make another copy of {name}: {cause}. If only one can exist at a time, "
                "set env.single_instance=true, which implies actors.envs=1"
            )
        if "must inherit from the gymnasium.Env" in cause and "gym" in sys.modules:
            return f"{name} {OLD_PACKAGE_MESSAGE}"
        return f"cannot make {name}: {cause}"


def find_env(env: EnvConfig, factory: Factory | None = None) -> EnvSource:
    recipe = factory or _find_spec(env.id)
    if not (isinstance(recipe, EnvSpec) and _is_atari(recipe)):
        if env.protocol:
            raise InputError(f"a protocol is for Atari games, and {env.id} is not one")
        return EnvSource(recipe, env)
    if max(env.action_repeat, env.frame_stack) > 1:
        raise InputError(
            "on Atari, env.kwargs.frameskip and env.kwargs.stack_num take the place of "
            "env.action_repeat and env.frame_stack"
        )
    options = resolve_atari_options(recipe, env.protocol, env.kwargs)
    return EnvSource(recipe, env.model_copy(update={"kwargs": options, "protocol": None}))


def find_atari_game(env_id: str) -> str | None:
    """As `EnvSource.atari_game`, without importing the module that the id names."""
    spec = _find_registered_spec(env_id.rpartition(":")[2])
    return spec.kwargs["game"] if spec and _is_atari(spec) else None


def _find_spec(env_id: str) -> EnvSpec:
    if env_id == FACTORY_ID:
        raise InputError(
            "this run's environment came from a Python factory: give it again as env= to "
            "bathyal.train, bathyal.evaluate or bathyal.watch"
        )
    module, _, name = env_id.rpartition(":")
    try:
        if module:
            import_module(module)
        return _find_registered_spec(name) or gymnasium.spec(name)  # raises, with a suggestion
    except (Exception, SystemExit) as error:
        cause = _explain_missing_id(module, name, error)
        raise InputError(f"cannot find the environment {env_id}: {cause}") from error


def _explain_missing_id(module: str, name: str, error: BaseException) -> str:
    cause = str(error).rstrip(".")
    if not isinstance(error, ImportError | gymnasium.error.Error):
        return f"importing {module} raised {type(error).__name__}: {cause}"
    if "gym" in sys.modules and name in getattr(sys.modules["gym"].envs, "registry", ()):
        return f"it {OLD_PACKAGE_MESSAGE}"
    package = re.split("[-/]", name)[0].lower()
    if not module and package.isidentifier() and package not in sys.modules and find_spec(package):
        return f"the package {package} is installed but not imported; use {package}:{name}"
    if "mean" in cause or isinstance(error, gymnasium.error.DeprecatedEnv):
        return cause
    return (
        f"{cause}. Name the module that registers it, as module:Id, with no .py; it may be "
        "installed, in the current directory or on PYTHONPATH"
    )


def _find_registered_spec(name: str) -> EnvSpec | None:
    """An id without a version resolves to the newest."""
    specs = [
        spec for spec in gymnasium.registry.values() if name in (spec.id, _strip_version(spec))
    ]
    return max(specs, key=lambda spec: spec.version or 0, default=None)


def _is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv" and "game" in spec.kwargs


def _strip_version(spec: EnvSpec) -> str:
    return spec.id.removesuffix(f"-v{spec.version}")
