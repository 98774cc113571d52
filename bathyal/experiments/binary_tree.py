"""Tsetis (2020), chapter 5."""

from bathyal.experiments.figures import plot_scaling
from bathyal.experiments.study import ExperimentResult, Study, Variant

_AGENTS = ("su", "su-ig1", "su-ig2", "bsp", "bdqn", "ube")


def run_experiment(study: Study) -> ExperimentResult:
    budget = {"stop.episodes": study.choose_size(1000, 5000)}
    variants = study.make_variants(
        [Variant("binary-tree", agent, {"method": agent}, budget) for agent in _AGENTS]
    )
    sizes = study.choose_size((5, 10, 20, 40, 80), tuple(range(10, 251, 10)))
    rows = study.run_increasing_sizes(variants, sizes, study.get_seeds(3, 5))
    return plot_scaling(
        "Binary tree: episodes until the greedy policy gets through", variants, rows
    )
