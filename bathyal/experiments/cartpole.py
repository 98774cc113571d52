"""Osband et al. (2018), section 4.2.2."""

import math

import numpy as np

from bathyal.experiments.figures import COLOURS, create_panels
from bathyal.experiments.study import ExperimentResult, Study, Variant, make_trial, select_rows
from bathyal.sweeps.trials import read_returns

_AGENTS = ("bsp", "bs", "dqn", "d4pg")
_RELAXED_THRESHOLDS = {"min_height": 0.5, "max_offset": 0.5, "max_speed": math.inf}
_REWARD_SETTINGS = {
    "bsuite-10": {f"env.kwargs.{key}": value for key, value in _RELAXED_THRESHOLDS.items()}
    | {"stop.episodes": 800},
    "paper": {},
}
_BIN_COUNT = 40


def run_experiment(study: Study) -> ExperimentResult:
    rewards = study.choose_size(["bsuite-10"], list(_REWARD_SETTINGS))
    variants = study.make_variants(
        [
            Variant(
                "cartpole-swingup",
                agent,
                {"reward": reward, "method": agent},
                _REWARD_SETTINGS[reward],
            )
            for reward in rewards
            for agent in _AGENTS
        ]
    )
    rows = study.run_trials(
        [make_trial(variant, seed) for seed in study.get_seeds(2, 5) for variant in variants]
    )
    figure, axes = create_panels(
        "Cartpole swing-up: each seed's training return", len(rewards), width=6.5
    )
    data, summary_lines = [], ["Mean return of the last 100 episodes, by seed:"]
    for variant in variants:
        reward, agent = variant.labels.values()
        panel, variant_rows = axes[rewards.index(reward)], select_rows(rows, variant)
        for row in variant_rows:
            returns = np.array(read_returns(study.runner.get_run_location(row["run"])))
            bins = [
                bin_returns
                for bin_returns in np.array_split(returns, _BIN_COUNT)
                if len(bin_returns)
            ]
            ends, means = np.cumsum(list(map(len, bins))), list(map(np.mean, bins))
            label = agent if row is variant_rows[0] else None
            panel.plot(ends, means, color=COLOURS[_AGENTS.index(agent)], label=label, alpha=0.8)
            data += [
                variant.labels | {"seed": row["seed"], "episode": end, "mean_return": mean}
                for end, mean in zip(ends, means, strict=True)
            ]
        panel.set(title=f"reward: {reward}", xlabel="episode", ylabel="return")
        panel.legend(frameon=False)
        scores = (
            "none" if r["mean_return"] is None else f"{r['mean_return']:.0f}" for r in variant_rows
        )
        summary_lines.append(f"{reward}, {agent}: " + "; ".join(scores))
    return ExperimentResult(figure, data, summary_lines)
