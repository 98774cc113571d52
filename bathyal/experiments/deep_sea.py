"""Osband et al. (2018), Figure 3, with the shipped preset beside the paper's agents."""

from bathyal.experiments.figures import plot_scaling
from bathyal.experiments.study import ExperimentResult, Study, Variant

_AGENTS = ("bsp", "bsr", "bs", "dqn", "noisy", "dropout", "ucb")


def run_experiment(study: Study) -> ExperimentResult:
    budget = {"stop.episodes": study.choose_size(1000, 500_000)}
    preset_variant = Variant("deep-sea", "bsp", {"method": "deep-sea preset"}, budget)
    paper_variants = (
        Variant("deep-sea-paper", agent, {"method": agent}, budget) for agent in _AGENTS
    )
    variants = study.make_variants([preset_variant, *paper_variants])
    sizes = study.choose_size((10, 14, 20, 30, 50), tuple(range(5, 61, 5)))
    rows = study.run_increasing_sizes(variants, sizes, study.get_seeds(3, 5))
    return plot_scaling("Deep Sea: episodes until 10% have reached the treasure", variants, rows)
