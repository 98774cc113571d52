"""The papers' experiments. Each is a module that defines `run_experiment(study)`."""

EXPERIMENTS = {
    "regression": "An ensemble with priors on 1-D data, and exact samples in the linear case.",
    "counterexamples": "Four popular measures of uncertainty, each beside the true posterior.",
    "deep-sea": "Episodes to learn against size, for bsp and the paper's baselines.",
    "sensitivity": "The largest Deep Sea solved, against heads, regularisation and prior scale.",
    "cartpole": "Sparse swing-up: bsp against bs, dqn and d4pg.",
    "montezuma": "Score and rooms reached, against prior scale.",
    "binary-tree": "Episodes to learn against size, for the thesis's six methods.",
    "optimism": "The deep-sea preset as shipped, at sizes that the papers did not reach.",
    "bsuite": "bsuite's scores for Deep Sea and its stochastic variant.",
}
