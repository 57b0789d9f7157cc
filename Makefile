# `.python-version` selects the interpreter. The Colab and Kaggle environments use their platform's.
PYTHON_VERSION := $(strip $(file < .python-version))
python_version.colab = 3.13
python_version.kaggle = 3.12
VENV ?= .venv
BIN := $(VENV)/bin

# Tests start many processes, and without bytecode each would compile its framework again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo finetune test lint colab hub core kaggle legacy matrix newest pins installs seaweedfs soak bench

# Creates the directory $(2) for the environment $(1), with the extra pip arguments $(3).
# environments/NAME.in has its requirements, and NAME.txt has the versions last tested.
define create_environment
python=$$(tools/find_python.sh $(or $(python_version.$(1)),$(PYTHON_VERSION))) && "$$python" -m venv --clear $(2)
$(2)/bin/python -m pip install --quiet "pip>=25.1" # the first release with --group
$(2)/bin/python -m pip install --quiet --no-compile -r environments/$(1).in \
	--group test $(if $(filter main,$(1)),--group lint) $(3)
touch $(2)/ready
endef

$(VENV)/ready: .python-version pyproject.toml environments/main.in environments/main.txt
	$(call create_environment,main,$(@D),-c environments/main.txt)

.venv-%/ready: .python-version pyproject.toml environments/%.in environments/%.txt
	$(call create_environment,$*,$(@D),-c environments/$*.txt)
.PRECIOUS: .venv-%/ready

demo: $(VENV)/ready
	$(BIN)/python -m examples.demo $(ARGS)

finetune: .venv-hub/ready
	.venv-hub/bin/python examples/finetune.py

# Runs pytest in the environment $(1), on the tests that match the marker expression $(2).
# pyproject.toml defines the markers. `ALL=1` drops the exclusions $(3), which keep a run short.
run_tests = $(1)/bin/python -m pytest -q -n 2 --dist loadgroup \
	-m "$(2)$(if $(ALL),,$(3:%= and not %))"

# The S3 server for the tests, which also accept a `weed` on the PATH.
seaweedfs: .seaweedfs/bin/weed
.seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.seaweedfs --channel conda-forge seaweedfs

# Keras selects its backend once per process, so the tests that train run once for each backend.
test: $(VENV)/ready
	KERAS_BACKEND=tensorflow $(call run_tests,$(VENV),not hub,slow backend_independent) -n 3
	KERAS_BACKEND=jax $(call run_tests,$(VENV),keras,slow export)
	@PATH="$$PATH:.seaweedfs/bin" command -v weed >/dev/null \
		|| echo 'The S3 tests were skipped. `make seaweedfs` installs their server.'

colab: .venv-colab/ready
	KERAS_BACKEND=jax $(call run_tests,.venv-colab,not hub,slow backend_independent version_independent)

hub: hub-jax hub-tensorflow
hub-jax hub-tensorflow: hub-%: .venv-hub/ready
	KERAS_BACKEND=$* $(call run_tests,.venv-hub,hub,slow) -n 0

core: core-legacy core-kaggle
core-legacy: $(VENV)/ready
	TF_USE_LEGACY_KERAS=1 $(call run_tests,$(VENV),core,slow) -n 0
core-kaggle: .venv-kaggle/ready
	KERAS_BACKEND=tensorflow $(call run_tests,.venv-kaggle,core,slow) -n 0

kaggle: .venv-kaggle/ready
	KERAS_BACKEND=tensorflow $(call run_tests,.venv-kaggle,not hub)
	KERAS_BACKEND=jax $(call run_tests,.venv-kaggle,keras)

legacy: $(VENV)/ready
	TF_USE_LEGACY_KERAS=1 $(call run_tests,$(VENV),keras)

matrix: kaggle legacy
	$(MAKE) test colab hub ALL=1

# Tests the latest releases in place of the pinned versions.
newest:
	$(call create_environment,main,.venv-newest)
	$(MAKE) test legacy VENV=.venv-newest ALL=1

# Run `make matrix` before committing these.
pins: pin-main pin-hub pin-colab pin-kaggle
pin-%:
	$(call create_environment,$*,.venv-pins-$*)
	.venv-pins-$*/bin/python -m pip freeze --exclude-editable > environments/$*.txt
	rm -r .venv-pins-$*

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.private_names

# Installs tpukit as its users do, in new environments, from today's releases.
installs: $(addprefix install-,jax tensorflow plot colab kaggle)
install-%:
	python=$$(tools/find_python.sh $(or $(python_version.$*),$(PYTHON_VERSION))) && "$$python" tools/check_install.py $*

soak: $(VENV)/ready
	$(BIN)/python -m benchmarks.soak_saves
	$(BIN)/python -m benchmarks.soak_worker
	KERAS_BACKEND=jax TPUKIT_SOAK_SEEDS=20 $(call run_tests,$(VENV),soak)

# It takes about four hours, or two and a half with REPEATS=1.
REPEATS ?= 3
run_benchmark = $(1)/bin/python -m benchmarks.$(2) --repeats $(REPEATS)

bench: $(VENV)/ready .venv-hub/ready seaweedfs
	for backend in tensorflow jax; do for name in checkpoints fingerprint_overhead resume_overhead; do \
		KERAS_BACKEND=$$backend $(call run_benchmark,.venv-hub,$$name) || exit; done; done
	$(call run_benchmark,.venv-hub,flax_loop)
	KERAS_BACKEND=jax $(BIN)/python -m benchmarks.features
	KERAS_BACKEND=jax $(BIN)/python -m benchmarks.object_state
	KERAS_BACKEND=jax $(BIN)/python -m benchmarks.outputs
	KERAS_BACKEND=jax $(call run_benchmark,.venv-hub,restart)
	$(call run_benchmark,$(VENV),store)
	$(call run_benchmark,$(VENV),s3)
	$(call run_benchmark,$(VENV),staging)
	KERAS_BACKEND=jax $(call run_benchmark,.venv-hub,goodput)
