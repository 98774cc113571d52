import pytest
import ray

from bathyal.api import prepare_setup
from bathyal.distributed.nodes import list_alive_nodes, sum_resource
from bathyal.distributed.placement import compute_placement


@pytest.mark.parametrize("preset", ["deep-sea", "atari"])
@pytest.mark.parametrize(
    ("cores", "actors", "shards"), [(1, 4, 4), (2, 2, 1), (2, 8, 3), (64, 8, 2)]
)
def test_all_processes_fit_on_a_private_ray(preset, cores, actors, shards):
    settings = {"replay.shards": shards, "learner.device": "cpu"}
    config, _, task, _ = prepare_setup(preset, settings, "auto", actors=actors)
    placement = compute_placement(config, task, [cores], 0, is_private=True)
    assert (
        actors * placement.actor_cpus + shards * placement.shard_cpus + placement.learner_cpus
        <= cores
    )
    assert min(placement.actor_cpus, placement.shard_cpus, placement.learner_cpus) > 0
    assert placement.learner_threads <= cores


def test_undersized_cluster_fits_one_actor_with_a_whole_cpu():
    config, _, task, _ = prepare_setup("atari", {}, "auto", actors=100)
    placement = compute_placement(config, task, [0, 4], 1, is_private=False)
    assert (placement.actor_cpus, placement.learner_gpus) == (1, 1)
    assert placement.learner_cpus + placement.shard_cpus + 1 <= 4


@pytest.mark.parametrize(
    ("accelerator", "gpu_count"), [("M2", 0), ("M3-Pro", 0), ("H100", 1), ("M60", 1)]
)
def test_apple_gpu_is_not_counted_as_cuda(accelerator, gpu_count, monkeypatch):
    resources = {"CPU": 8, "GPU": 1, f"accelerator_type:{accelerator}": 1}
    node = {"NodeID": "0", "Resources": resources, "Labels": {}, "Alive": True}
    monkeypatch.setattr(ray, "nodes", lambda: [node])
    assert sum_resource(list_alive_nodes(), "GPU") == gpu_count


@pytest.mark.ray
def test_already_initialized_ray_is_treated_as_a_cluster():
    setup = prepare_setup("deep-sea", {"learner.device": "cuda"}, actors=1000)
    assert setup.address == ray.get_runtime_context().gcs_address
    assert prepare_setup("deep-sea", {}, actors=0).address is None
    assert prepare_setup("deep-sea", {}).config.actors.count == 0  # it is faster without actors
