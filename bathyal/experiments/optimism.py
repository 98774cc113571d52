"""The `deep-sea` preset with only the size changed."""

from bathyal.experiments.figures import plot_scaling
from bathyal.experiments.study import ExperimentResult, Study, Variant


def run_experiment(study: Study) -> ExperimentResult:
    variants = study.make_variants([Variant("deep-sea", "bsp", {"method": "deep-sea preset"})])
    sizes = study.choose_size((10, 30, 50, 100), (10, 30, 50, 100, 200))
    rows = study.run_increasing_sizes(variants, sizes, study.get_seeds(3, 5))
    return plot_scaling("Deep Sea with an optimistic prior", variants, rows)
