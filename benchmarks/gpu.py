"""The GPU benchmarks: `python -m benchmarks.gpu`."""

from collections import defaultdict

import torch
from torch.utils._pytree import tree_map

from bathyal.learner.learner import Learner
from bathyal.replay.sampler import make_local_exchange
from bathyal.utils.machine import reuse_freed_memory
from benchmarks.clock import measure_call_rate
from benchmarks.eager import EagerBsp
from benchmarks.job import run_measurement
from benchmarks.recordings import make_filled_shard, record_chunks
from benchmarks.table import print_cells, print_row, start_table

_BATCH_SIZE, _REPLAY_ROWS, _REPEATS = 512, 500_000, 3
_LEARNER_SECONDS, _RUN_SECONDS = 1.5, 15
_APE_X_RATES = {"steps": 12_500, "samples": 9_700}  # per second (Horgan et al., 2018)


def measure_learner_rates(game: str) -> dict[str, list[float]]:
    """Samples per second. The eager baseline skips replay, and reuses one decoded batch."""
    settings = {"learner.batch_size": _BATCH_SIZE, "learner.device": "cuda", "actors.envs": 16}
    recording = record_chunks(f"ALE/{game}-v5", 8192, settings)
    (config, _, task, _), state = recording.setup, recording.state
    learner = Learner(
        config, task, [make_local_exchange(make_filled_shard(recording, _REPLAY_ROWS))], state
    )
    eager, packed_batch = (
        EagerBsp(config, state.weights, learner.device),
        learner._prefetcher.take_batch(1),
    )
    gpu_batch = tree_map(torch.Tensor.contiguous, packed_batch.packing.unpack(packed_batch.data))
    cpu_batch, update_count = tree_map(torch.Tensor.cpu, gpu_batch), config.learner.publish_period
    workloads = {
        "bathyal": (
            lambda: (learner.run_updates(update_count), learner.copy_weights()()),
            update_count,
        ),
        "copied": (lambda: eager.update(tree_map(torch.Tensor.cuda, cpu_batch)), 1),
        "resident": (lambda: eager.update(gpu_batch), 1),
    }
    rates = defaultdict(list)
    for _ in range(_REPEATS):
        for name, (call, batch_count) in workloads.items():
            rates[name].append(
                measure_call_rate(call, _LEARNER_SECONDS) * batch_count * _BATCH_SIZE
            )
    learner.close()
    return rates


def main() -> None:
    start_table()
    if not torch.cuda.is_available():
        for workload_name in (f"`bsp` learner, batch {_BATCH_SIZE}", "Atari end to end"):
            print_cells(workload_name, "not measured", "", "", "", "")
        return
    reuse_freed_memory()
    for game in ("Pong", "Seaquest"):
        rates, title = (
            measure_learner_rates(game),
            f"`bsp` learner, batch {_BATCH_SIZE}, {game}, samples/s",
        )
        print_row(title, rates["bathyal"], "eager, batch from the host", rates["copied"], 3)
        print_row(title, rates["bathyal"], "eager, batch on the GPU", rates["resident"])
    for game in ("Pong", "Seaquest"):
        measured_rates = run_measurement(
            "training:measure_rates", f"ALE/{game}-v5", {}, _RUN_SECONDS
        )
        for unit, published in _APE_X_RATES.items():
            print_row(
                f"{game} end to end, {unit}/s", [measured_rates[unit]], "Ape-X", [published], 1
            )


if __name__ == "__main__":
    main()
