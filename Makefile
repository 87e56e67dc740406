# Each target makes .venv and installs into it, if that has not been done.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint

demo: .venv/core
	rm -rf out/demo
	$(BIN)/python train.py --preset=tiny --ctr_lambda=0.02 --compile=False --out_dir=out/demo/run
	$(BIN)/python sample.py --ckpt=demo-fables --ace_lambda=2

test: .venv/dev
	$(BIN)/python -m pytest -n 2

# Adds what is slow or downloads a model. ONLY may give a marker expression, as pytest's -m does.
test-all: .venv/dev
	$(BIN)/python -m pytest -n 2 --dist=worksteal -m "$(ONLY)"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/core: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

.venv/dev: requirements-dev.txt .venv/core
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@
