PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Many tests start interpreters, which are slow without cached bytecode.
export PYTHONDONTWRITEBYTECODE :=
PYTEST := -m pytest -q -n 2 --dist loadfile
# Tests of launchers, deaths and hangs spend much of their time waiting, so with them a third worker has room.
PYTEST_3 := $(subst -n 2,-n 3,$(PYTEST))
XLA := ABREAST_REQUIRE_BACKENDS=1 PJRT_DEVICE=CPU PYTHONPATH=$(CURDIR)/src .venv-xla/bin/python
NEWEST := PYTHONPATH=$(CURDIR)/src .venv-newest/bin/python
SIMULATOR := $(BIN)/python -m tests.simulator
GPU_TESTS := -m gpu --ignore-glob='*/test_xla*'
CORE_TESTS := $(addprefix tests/,comm data metrics optim update test_trainer.py checkpoint launcher/test_carrying.py)
TORCH_TESTS := $(addprefix tests/strategies/test_,fsdp.py mesh.py large_models.py torch_ddp.py) tests/test_torch.py
# These take long and depend little on the versions, so only `make test` runs them.
ONCE := $(addprefix --ignore tests/update/,test_combinations.py test_random_state.py) \
	--ignore tests/metrics/test_against_sklearn.py --ignore tests/checkpoint/test_new_data.py \
	--ignore tests/data/test_tokens.py \
	--deselect tests/data/test_through_trainer.py::test_unusual_batches_equal_the_plain_loop_on_three_processes \
	--deselect tests/comm/test_world.py::test_the_conformance_suite_passes_at_other_sizes \
	--deselect tests/data/test_through_trainer.py::test_any_size_and_cut_equals_the_plain_loop \
	--deselect tests/checkpoint/test_resume.py::test_a_new_process_resumes_from_every_step_to_the_same_bits

.PHONY: demo test docs lint test-backends test-simulated test-newest test-gpu bench bench-gpu

demo: .venv/.demo
	$(BIN)/python examples/digits.py

test: .venv/.dev
	$(BIN)/python $(PYTEST_3)

docs: .venv/.dev
	rm -rf site
	$(BIN)/sphinx-build --quiet --fail-on-warning docs site
	@echo Open site/index.html

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-backends: .venv/.dev
	scripts/setup-backends.sh
	ABREAST_REQUIRE_BACKENDS=1 $(BIN)/python $(PYTEST_3) -m backend --ignore-glob='*/test_xla*'
	$(XLA) $(PYTEST) -m backend $(shell find tests -name 'test_xla*.py')
	$(XLA) $(PYTEST) $(CORE_TESTS) $(TORCH_TESTS) $(ONCE) -k 'not twenty_fits'

test-simulated: .venv/.dev
	$(SIMULATOR) cuda:2 $(PYTEST) $(GPU_TESTS)
	$(SIMULATOR) mps $(PYTEST) $(GPU_TESTS)

test-newest: .venv/.dev
	scripts/setup-backends.sh newest
	$(NEWEST) $(PYTEST) $(CORE_TESTS) tests/strategies tests/test_torch.py $(ONCE)
	$(NEWEST) -m pytest -q -m backend tests/test_packaging.py -k first_example

# These two use the torch that $(PYTHON) already has, since that is the build that fits the GPU.
test-gpu:
	PYTHONPATH=$(CURDIR)/src $(PYTHON) -m pytest -q -rs $(GPU_TESTS)

bench-gpu:
	PYTHONPATH=$(CURDIR)/src $(PYTHON) -m benchmarks.speed --gpu

bench: .venv/.dev
	$(BIN)/python -m benchmarks.speed

.venv/.demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile '$(TORCH)' scikit-learn -e .
	touch $@

# uv installs these in a fraction of pip's time. Only timm's schedulers are tested, and the rest needs torchvision, so it
# is kept where nothing else finds it.
.venv/.dev: .venv/.demo requirements-dev.txt
	$(BIN)/pip install -q -c requirements-dev.txt uv
	$(BIN)/uv pip install -q --python .venv '$(TORCH)' -r requirements-dev.txt
	$(BIN)/uv pip install -q --python .venv --no-deps --target .venv/timm-alone timm==1.0.32
	touch $@
