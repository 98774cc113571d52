"""The layers of default settings, derived from the task and the machine."""

from functools import reduce

from bathyal import presets
from bathyal.agents import get_agent_class
from bathyal.config import ActorsConfig, LearnerConfig, ReplayConfig, flatten_settings
from bathyal.envs.batch import EnvBatch
from bathyal.envs.source import EnvSource
from bathyal.envs.task import Task
from bathyal.settings.layers import (
    Layer,
    apply_agent_tables,
    get_agent_name,
    merge_layers,
    validate_section,
)
from bathyal.settings.resources import (
    choose_actor_count,
    choose_batches_per_draw,
    choose_gpu_layout,
    expects_gpu,
)

_NETWORK_KEYS = {"agent.hidden", "agent.dueling", "learner.learning_rate", "learner.max_grad_norm"}


def get_general_defaults(
    source: EnvSource, task: Task, overrides: Layer, address: str | None, agent_name: str
) -> Layer:
    layer = apply_agent_tables(
        presets.read_preset("_pixels" if task.has_images else f"_{task.kind}"), agent_name
    )
    has_gpu = expects_gpu(overrides.get("learner", {}).get("device", "auto"), address)
    if task.has_images and has_gpu:
        layer = merge_layers(layer, apply_agent_tables(presets.read_preset("_gpu"), agent_name))
    if source.atari_game:
        # The Atari convention. Both settings bias Q-values, so other image tasks use neither.
        layer = merge_layers(layer, {"agent": {"reward_clip": 1.0, "huber_delta": 1.0}})
    if "mean_return" in overrides.get("stop", {}):
        period = 250_000 if source.atari_game else 10_000
        layer = merge_layers(
            layer, {"stop": {"when_solved": True}, "eval": {"every_steps": period}}
        )
    layer = merge_layers(
        layer, {"actors": {"count": choose_actor_count(source, task, has_gpu, address)}}
    )
    if has_gpu and source.atari_game and not address:
        actor_count = validate_section(
            ActorsConfig, merge_layers(layer, overrides)["actors"], "actors"
        ).count
        layer = merge_layers(layer, choose_gpu_layout(actor_count))
    return layer


def get_untuned_defaults(envs: EnvBatch, agent_name: str) -> Layer:
    """Return the defaults for a task that has no tuned preset."""
    layers = presets.read_preset("_untuned")
    layer_names = ["all", envs.traits.family, *([] if envs.traits.has_time_limit else ["endless"])]
    return reduce(
        merge_layers,
        (apply_agent_tables(layers[layer_name], agent_name) for layer_name in layer_names),
    )


def get_table_defaults(merged: Layer, user: Layer, untuned: Layer, task: Task) -> Layer:
    """Return the defaults for a tabular torso, or fall back to `mlp`.

    The fallback applies if the task does not support a table, or if the user set network keys,
    which a table would ignore, without setting `agent.torso`.
    """
    torso = merged.get("agent", {}).get("torso")
    if torso not in ("table", "one_hot"):
        return {}
    user_keys = dict(flatten_settings(user)).keys()
    is_supported = task.states or torso == "one_hot"
    if not is_supported or ("agent.torso" not in user_keys and user_keys & _NETWORK_KEYS):
        return {"agent": {"torso": "mlp"}}
    if torso == "one_hot" and untuned:  # the `one_hot` layer is tuned for networks
        layers, agent_name = presets.read_preset("_untuned"), get_agent_name(merged)
        untuned = merge_layers(
            apply_agent_tables(layers["index"], agent_name),
            apply_agent_tables(layers["one_hot_table"], agent_name),
        )
    return merge_layers(presets.read_preset("_table"), untuned)


def adapt_defaults(defaults: Layer, user: Layer, task: Task) -> Layer:
    """Adjust `defaults` to the `user` layer, so that only user settings can conflict."""
    merged = merge_layers(defaults, user)
    agent_fields = get_agent_class(get_agent_name(merged)).Settings.model_fields
    actors = validate_section(ActorsConfig, merged["actors"], "actors")
    # Enough slack for every actor to collect a chunk while the learner updates.
    replay = {"slack": actors.count * actors.envs * actors.chunk_steps} | defaults.get("replay", {})
    replay_config = validate_section(
        ReplayConfig, merged.get("replay", {}) | {"warmup": 1}, "replay"
    )
    replay["warmup"] = min(replay.get("warmup", ReplayConfig().warmup), replay_config.capacity)
    batch_size = validate_section(LearnerConfig, merged.get("learner", {}), "learner").batch_size
    batches_per_draw = choose_batches_per_draw(
        task, batch_size, replay_config.samples_per_insert, on_ray=actors.count > 0
    )
    return defaults | {
        "learner": {"batches_per_draw": batches_per_draw} | defaults.get("learner", {}),
        "agent": {
            key: value for key, value in defaults.get("agent", {}).items() if key in agent_fields
        },
        "replay": replay,
    }
