"""Times Bathyal and its peers alternately, on the same workloads, and prints ratios."""

import argparse
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.job import run_measurement
from benchmarks.scale import print_scale
from benchmarks.table import format_number, print_row, start_table
from benchmarks.work import DEEP_SEA_SIZE, DqnWorkload

_TRAINERS = {"Tianshou": "tianshou", "Stable-Baselines3": "sb3", "RLlib": "rllib"}
_HIGH_MOTION_GAMES = ("Seaquest", "Enduro")  # more pixels change per step, which is slower
_REPLAY_GAMES = ("Pong", "Breakout", "MsPacman", "Seaquest", "MontezumaRevenge")
_MIN_PEER_FRACTION = 0.75  # a peer below this fraction of the best rate is not repeated


class BenchmarkSuite:
    def __init__(self, peer_python: str, repeats: int, seconds: float) -> None:
        self._peer_python = peer_python
        self._repeats = range(repeats)
        self._seconds = seconds
        self.notes: list[str] = []

    def run_atari(self) -> None:
        for batch_size in (32, 256):
            workload, rates = DqnWorkload("Pong", batch_size, self._seconds), defaultdict(list)
            peers = list(_TRAINERS)
            for _ in self._repeats:
                for name in peers:
                    rates[name].append(
                        self._measure_peer(f"{_TRAINERS[name]}:measure_dqn_rate", workload)
                    )
                for agent in ("dqn", "bsp"):
                    rates[agent].append(
                        run_measurement("training:measure_dqn_rate", workload, agent)
                    )
                    rates[agent, "Ray"].append(
                        run_measurement("training:measure_dqn_rate", workload, agent, 1)
                    )
                best = max(peers, key=lambda name: median(rates[name]))
                peers = [
                    peer
                    for peer in peers
                    if max(rates[peer]) > _MIN_PEER_FRACTION * median(rates[best])
                ]
            title = f"Pong, batch {batch_size}"
            print_row(f"{title}, `dqn`, steps/s", rates["dqn"], best, rates[best], 2)
            print_row(f"{title}, `bsp`", rates["bsp"], f"{best}'s DQN", rates[best], 1.5)
            for agent in ("dqn", "bsp"):
                ray_rates = rates[agent, "Ray"]
                print_row(f"{title}, `{agent}` on Ray", ray_rates, "serial", rates[agent], 0.75)
            self.notes.append(
                f"{title}: "
                + ", ".join(f"{peer} {format_number(median(rates[peer]))}" for peer in _TRAINERS)
            )
            for game in _HIGH_MOTION_GAMES:
                bathyal_values, peer_values = self._measure_dqn_pairs(
                    _TRAINERS[best], workload._replace(game=game)
                )
                print_row(
                    f"{game}, batch {batch_size}, `dqn`", bathyal_values, best, peer_values, 2
                )

    def run_cartpole(self) -> None:
        bathyal_values, peer_values = self._measure_dqn_pairs(
            "sb3", DqnWorkload(None, 32, self._seconds / 2)
        )
        print_row(
            "CartPole-v1, `dqn`, steps/s", bathyal_values, "Stable-Baselines3", peer_values, 3
        )

    def run_deep_sea(self) -> None:
        seconds, episodes = defaultdict(list), defaultdict(list)
        for seed in self._repeats:
            for library, measure_job in (
                ("Bathyal", run_measurement),
                ("bsuite", self._measure_peer),
            ):
                start = time.perf_counter()
                solved_at = measure_job(
                    f"{'training' if library == 'Bathyal' else library}:solve_deep_sea", seed
                )
                seconds[library].append(time.perf_counter() - start)
                episodes[library].append(solved_at or "not solved")
        title = f"Deep Sea {DEEP_SEA_SIZE}, seconds from start to solved"
        print_row(title, seconds["Bathyal"], "bsuite", seconds["bsuite"], 20, lower_is_better=True)
        self.notes.append(f"Deep Sea, episodes by seed: {dict(episodes)}")

    def run_replay(self) -> None:
        seconds, repeats = self._seconds / 8, len(self._repeats)
        peer_values = self._measure_peer("cpprb:measure_replay", seconds, repeats)
        games = {
            game: run_measurement("shard:measure_replay", game, seconds, repeats)
            for game in _REPLAY_GAMES
        }
        for key, title, target in (
            ("bytes", "Replay, bytes a transition", 5),
            ("insert", "Replay, inserts/s with compression", 2),
            ("sample", "Replay, samples/s with decoding and updates", 0.4),
        ):
            bathyal_values = [
                fmean(repeat_values)
                for repeat_values in zip(*(results[key] for results in games.values()), strict=True)
            ]
            print_row(
                title,
                bathyal_values,
                "cpprb",
                peer_values[key],
                target,
                lower_is_better=key == "bytes",
            )
            game_medians = (
                f"{game} {format_number(median(results[key]))}" for game, results in games.items()
            )
            self.notes.append(f"{title}: {', '.join(game_medians)}")
        for env in ("ALE/Pong-v5", "CartPole-v1"):
            small_rates, large_rates = run_measurement(
                "shard:measure_capacity_scaling", env, seconds, 2 * repeats + 1
            )
            print_row(
                f"Samples/s from 10 million rows, {env}",
                large_rates,
                "1 million",
                small_rates,
                0.67,
            )

    def run_help(self) -> None:
        def time_help_command() -> float:
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "bathyal", "--help"], capture_output=True, check=True
            )
            return time.perf_counter() - start

        durations = [time_help_command() for _ in range(11)]
        print_row(
            "`bathyal --help`, seconds", durations, "limit", [0.3] * 11, 1, lower_is_better=True
        )

    def _measure_dqn_pairs(
        self, peer: str, workload: DqnWorkload
    ) -> tuple[list[float], list[float]]:
        bathyal_values, peer_values = [], []
        for _ in self._repeats:
            peer_values.append(self._measure_peer(f"{peer}:measure_dqn_rate", workload))
            bathyal_values.append(run_measurement("training:measure_dqn_rate", workload))
        return bathyal_values, peer_values

    def _measure_peer(self, function: str, *arguments: Any) -> Any:
        return run_measurement(f"peers.with_{function}", *arguments, peer_python=self._peer_python)


def main() -> None:
    names = ["help", "cartpole", "replay", "atari", "deep-sea", "scale"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--peers", type=Path, required=True, help="the peers' Python executable")
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--seconds", type=int, choices=range(8, 999), default=8, metavar="T")
    options = parser.parse_args()
    suite = BenchmarkSuite(str(options.peers.absolute()), options.repeats, options.seconds)
    run_measurement("training:compile_kernels")
    if comparisons := [name for name in options.only if name != "scale"]:
        start_table()
        for name in comparisons:
            getattr(suite, f"run_{name.replace('-', '_')}")()
        print("", *suite.notes, "The GPU rows are not measured here: `make gpu-check`.\n", sep="\n")
    if "scale" in options.only:
        print_scale(options.seconds)


if __name__ == "__main__":
    main()
