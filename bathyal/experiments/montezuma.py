"""Osband et al. (2018), section 4.2.3."""

from dataclasses import replace

from bathyal.experiments.figures import COLOURS, create_panels
from bathyal.experiments.study import ExperimentResult, Study, Variant, make_trial
from bathyal.policies.evaluation import prepare_evaluation, run_evaluation
from bathyal.sweeps.trials import read_returns

_SCALE_KEY = "agent.prior_scale"
_QUICK_SETTINGS = {"env.id": "ALE/MontezumaRevenge-v5", "stop.seconds": 180, "eval.max_steps": 2000}


def run_experiment(study: Study) -> ExperimentResult:
    preset, settings = study.choose_size(("atari", _QUICK_SETTINGS), ("montezuma", {}))
    scales = study.choose_size((0.0, 0.1), (0.0, 0.03, 0.1, 0.3, 1.0))
    variants = study.make_variants(
        [
            Variant(preset, "bsp", {_SCALE_KEY: scale}, settings | {_SCALE_KEY: scale})
            for scale in scales
        ]
    )
    data = []
    for row in study.run_trials(
        [make_trial(variant, seed) for seed in study.get_seeds(1, 3) for variant in variants]
    ):
        study.runner.log_message(f"Evaluating {row['run']}")
        returns = read_returns(location := study.runner.get_run_location(row["run"]))
        training_metrics = {
            "training_games": len(returns),
            "games_that_scored": sum(map(bool, returns)),
        }
        setup = prepare_evaluation(location)
        source = replace(setup.source, counts_rooms=True)  # disabled when training on a GPU
        scores = run_evaluation(setup._replace(source=source), row["seed"])
        frames = row["env_steps"] * source.kwargs["frameskip"]
        evaluation_metrics = {
            "frames": frames,
            "score": scores.mean_return,
            "rooms": scores.rooms or 0,
        }
        data.append(
            {_SCALE_KEY: row[_SCALE_KEY], "seed": row["seed"]}
            | evaluation_metrics
            | training_metrics
        )
    frames = max(row["frames"] for row in data)
    figure, axes = create_panels(f"Montezuma's Revenge, after up to {frames:,} frames", 3)
    titles = {"score": "Mean evaluation score", "rooms": "Rooms seen in evaluation"}
    titles["games_that_scored"] = "Training games that scored"
    for panel, (key, title) in zip(axes, titles.items(), strict=True):
        values = [row[key] for row in data]
        panel.plot(
            [f"{row[_SCALE_KEY]:g}" for row in data], values, "o", color=COLOURS[0], clip_on=False
        )
        panel.set(title=title, xlabel=_SCALE_KEY, xmargin=0.3, ylim=(0, max(*values, 2) * 1.1))
    summary_lines = [", ".join(f"{key}={value:,}" for key, value in row.items()) for row in data]
    return ExperimentResult(figure, data, summary_lines)
