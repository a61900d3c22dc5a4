PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.installed

.PHONY: audit test check format lock zoo reproduce bench

audit: $(READY)  ## Audit the bundled walker
	$(BIN)/recaudit audit

test: check  ## Lint, check types and run the tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile

check: $(READY)  ## Lint and check types without modifying files
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)  ## Format the code and apply lint fixes
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

lock: $(READY)  ## Pin the installed versions in constraints.txt
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt

reproduce: $(READY)  ## Rebuild the bundled models and docs/results.md; resumable
	$(BIN)/python benchmarks/reproduce.py $(SHAPING_SEEDS)

bench: zoo  ## Time recaudit against its baselines, and write docs/speed.md; resumable
	$(BIN)/python benchmarks/speed.py

ZOO ?= ../shared/zoo
ZOO_OUT ?= build/zoo
ZOO_POLICIES := playground_g1 playground_go1 mjlab_g1 rllab_g1 rlgym_h1 booster_t1 himloco_go2
# Each publisher's config, and the settings that its files omit.
playground_g1 := zoo/playground_g1.toml
playground_go1 := zoo/playground_go1.toml
mjlab_g1 := $(ZOO)/mjlab_g1/deploy.yaml zoo/g1_start.toml
rllab_g1 := $(ZOO)/rllab_g1/deploy.yaml zoo/g1_start.toml
rlgym_h1 := $(ZOO)/rlgym_h1/h1.yaml zoo/rlgym_h1.toml
booster_t1 := $(ZOO)/booster_t1/T1_train.yaml
himloco_go2 := $(ZOO)/himloco_go2/base.yaml $(ZOO)/himloco_go2/config.yaml zoo/himloco_go2.toml
AGILE := $(ZOO)/agile_g1/Velocity-Height-G1-History-v0

zoo: $(ZOO_POLICIES:%=$(ZOO_OUT)/%/policy.toml) $(ZOO_OUT)/agile_g1/policy.toml  ## Import the published policies in ZOO

.SECONDEXPANSION:
$(ZOO_OUT)/%/policy.toml: $(ZOO)/%/policy.onnx $(ZOO)/%/scene.xml $$($$*) | $(READY)
	rm -rf $(@D)
	$(BIN)/recaudit import $^ --out $(@D)

$(ZOO_OUT)/agile_g1/policy.toml: $(AGILE).onnx $(AGILE).yaml $(ZOO)/agile_g1/scene.xml zoo/agile_g1.toml | $(READY)
	rm -rf $(@D)
	$(BIN)/recaudit import $^ --out $(@D)

$(ZOO)/%.onnx:
	$(error $@ is missing. Point ZOO at the directory of published policies)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 14) and "recaudit needs Python 3.14: delete .venv, and run make PYTHON=python3.14")'
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev]"
	touch $@
