VERSION := $(shell cat .python-version)
# To name the interpreter yourself: make demo PYTHON=/path/to/python
PYTHON ?= python$(VERSION) python3 python $$(uv python find --system $(VERSION) 2>/dev/null) \
	"$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/$(VERSION)*/bin/python
BIN := .venv/bin
UV := $(BIN)/uv
# Without bytecode, each process takes seconds longer to import torch.
PIP := $(UV) pip install --compile-bytecode
INSTALL := $(PIP) --python $(BIN)/python --constraint constraints.txt --editable
DEMO := $(BIN)/bathyal train deep-sea --set env.kwargs.size=20 --episodes 600

.PHONY: install demo test test-slow lint docs bench gpu-check drill drill-slurm drill-ray-up kills soak

install: .venv/.installed

demo: install
	@echo "Deep Sea 20: one of a million action sequences finds the treasure."
	@runs=runs/demo-$$(date +%Y%m%d-%H%M%S) && \
	printf "\n== Bootstrapped DQN with randomized priors\n" && \
	$(DEMO) --agent bsp --out $$runs/bsp && $(BIN)/bathyal eval $$runs/bsp && \
	printf "\n== Epsilon-greedy DQN, with the same budget\n" && \
	$(DEMO) --agent dqn --out $$runs/dqn && $(BIN)/bathyal eval $$runs/dqn

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow"

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow

# For some of it: make bench ARGS="--only replay cartpole --repeats 1"
bench: install .venv-peers/.installed
	@$(BIN)/python -m benchmarks --peers .venv-peers/bin/python $(ARGS)

gpu-check: .venv/.developing
	$(BIN)/pytest tests/learner/test_gpu.py
	@$(BIN)/python -m benchmarks.gpu

drill: .venv/.drilling
	$(BIN)/python -m drills.cluster

drill-slurm: .venv/.developing
	$(BIN)/python -m drills.slurm

drill-ray-up: .venv/.drilling
	$(BIN)/python -m drills.ray_up

kills soak: install
	$(BIN)/python -m drills.$@

docs: install
	$(BIN)/python docs/generate.py

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Named after the version, so that an environment of another Python is made again.
.venv/.python-$(VERSION):
	@for python in $(PYTHON); do \
	  "$$python" --version 2>/dev/null | grep -qF "Python $(VERSION)." || continue; \
	  echo "Creating .venv with $$python"; \
	  exec "$$python" -m venv --clear .venv; \
	done; \
	echo "error: Python $(VERSION) was not found; get it with 'uv python install $(VERSION)'" \
	  "or 'conda create -n bathyal -c conda-forge python=$(VERSION)'" >&2; \
	exit 1
	$(BIN)/python -m pip install --constraint constraints.txt uv
	@touch $@

.venv/.installed: pyproject.toml constraints.txt .venv/.python-$(VERSION)
	$(INSTALL) .
	@touch $@

.venv/.developing: pyproject.toml constraints.txt .venv/.python-$(VERSION)
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.installed

.venv/.drilling: .venv/.developing
	$(INSTALL) '.[cluster]'
	@touch $@

.venv-peers/.installed: benchmarks/peers/requirements.txt .venv/.python-$(VERSION)
	$(UV) venv --clear --python $(BIN)/python .venv-peers
	$(PIP) --python .venv-peers/bin/python --requirement $<
	@touch $@
