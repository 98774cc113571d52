"""Deep Sea scores under bsuite's scoring rule (Osband et al., 2020)."""

from statistics import fmean

import numpy as np

from bathyal.envs.deep_sea import make_action_map
from bathyal.experiments.figures import COLOURS, create_panels
from bathyal.experiments.study import ExperimentResult, Study, Variant, make_trial, select_rows
from bathyal.replay.rows import RowFormat, decode_into, get_row_addresses, read_rows
from bathyal.runs.checkpoints import require_checkpoint
from bathyal.runs.replay_snapshots import ReplaySnapshotStore
from bathyal.storage.store import open_store

_MAPPING_SEED = 42
_BUDGETS = (200, 1000, 10_000)  # episodes; a run is extended only while it is unsolved
_LOG_POINTS = [10, 12, 14, 17, 20, 25, 30, 40, 50, 60, 70, 80, 90]  # multiplied by powers of ten
# Per task: the threshold on the fraction of bad episodes, and the first episode that counts.
_SOLVE_CRITERIA = {"deep_sea": (0.9, 1), "deep_sea_stochastic": (0.8, 100)}


def find_solved_episode(is_bad: np.ndarray, threshold: float, first_episode: int) -> int | None:
    """The first bsuite-logged episode where the fraction of bad episodes is below `threshold`."""
    logged = np.r_[1:10, np.outer(10 ** np.arange(4), _LOG_POINTS).ravel()]
    logged = logged[(logged >= first_episode) & (logged <= len(is_bad))]
    passed = logged[is_bad.cumsum()[logged - 1] / logged < threshold]
    return int(passed[0]) if len(passed) else None


def find_bad_episodes(location: str) -> np.ndarray:
    """Flag each episode whose actions left the diagonal. Only the replay records the actions."""
    checkpoint = require_checkpoint(location)
    kwargs, is_bad = checkpoint.read_config().env.kwargs, []
    size = kwargs["size"]
    right_actions = make_action_map(size, kwargs["mapping_seed"], axes=2).ravel()
    for _, chunk, _ in ReplaySnapshotStore(
        open_store(location), checkpoint.manifest.replay
    ).load_chunks(1):
        rows = read_rows(get_row_addresses(chunk), chunk.fields.dtype, RowFormat(1, 1.0, np.inf))
        cells = np.empty((2, len(rows.action), 1), np.int64)
        decode_into(cells, rows, ())
        cell = cells[0, :, 0]
        is_bad.append((cell % (size + 1) == 0) & (rows.action != right_actions[cell]))
    return np.concatenate(is_bad).reshape(-1, size).max(1)


def run_experiment(study: Study) -> ExperimentResult:
    task_settings = {
        task: {"env.kwargs.stochastic": task != "deep_sea"} for task in _SOLVE_CRITERIA
    }
    variants = study.make_variants(
        [
            Variant("deep-sea", "bsp", {"task": task}, settings)
            for task, settings in task_settings.items()
        ]
    )
    sizes, seeds = range(10, 51, study.choose_size(10, 2)), study.get_seeds(1, 1)
    cases = [(variant, size, seed) for seed in seeds for size in sizes for variant in variants]
    solved: dict[tuple[str, int, int], int | None] = {}
    for budget in _BUDGETS:
        # One env and no eviction, so the replay holds every episode in order.
        fixed_settings = {
            "stop.episodes": budget,
            "stop.when_solved": False,
            "replay.capacity": 10**6,
        }
        fixed_settings |= {
            "env.kwargs.mapping_seed": _MAPPING_SEED,
            "actors.count": 0,
            "actors.envs": 1,
        }
        trials = [
            make_trial(
                variant, seed, fixed_settings | {"env.kwargs.size": size}, size=size, budget=budget
            )
            for variant, size, seed in cases
            if not solved.get((variant.labels["task"], size, seed))
        ]
        for row in study.run_trials(trials):
            is_bad = find_bad_episodes(study.runner.get_run_location(row["run"]))
            solved[row["task"], row["size"], row["seed"]] = find_solved_episode(
                is_bad, *_SOLVE_CRITERIA[row["task"]]
            )
    data = [
        {"task": task, "size": size, "seed": seed, "solved_at_episode": episode}
        | {"beats_dithering": bool(episode and episode < 2**size + 100)}
        for (task, size, seed), episode in solved.items()
    ]
    figure, (axes,) = create_panels("The deep-sea preset, by bsuite's rule", 1, width=7)
    summary_lines = []
    for variant, colour in zip(variants, COLOURS, strict=False):
        if variant_rows := select_rows(data, variant):
            score = fmean(row["beats_dithering"] for row in variant_rows)
            summary_lines.append(
                f"{variant.labels['task']}: score {score:.2f} over {len(variant_rows)} runs"
            )
            episodes = [row["solved_at_episode"] or _BUDGETS[-1] for row in variant_rows]
            axes.plot(
                [row["size"] for row in variant_rows],
                episodes,
                "o",
                color=colour,
                label=summary_lines[-1],
            )
    axes.set(xlabel="size", ylabel=f"episodes to solve ({_BUDGETS[-1]:,} if never)", yscale="log")
    axes.legend(frameon=False)
    return ExperimentResult(figure, data, summary_lines)
