# PYTHON=path selects the interpreter. By default, scripts/find_python.sh searches for one.
PYTHON_VERSION := $(shell cat .python-version)
NOT_FOUND = $(if $(PYTHON),PYTHON=$(PYTHON) is not a working Python $(PYTHON_VERSION),Python \
	$(PYTHON_VERSION) was not found). Install Python $(PYTHON_VERSION) with its venv module, or \
	install uv and let it download Python
INTERPRETER = $(or $(shell sh scripts/find_python.sh $(PYTHON_VERSION) $(PYTHON)),$(error $(NOT_FOUND)))

BIN := .venv/bin
UV := .venv-uv/bin/uv
REQUIREMENTS := pyproject.toml constraints.txt
PINNED := --constraint constraints.txt --build-constraint constraints.txt
# Python compiles the modules that it imports. Compiling all the others is most of an install.
PIP_INSTALL := pip install --no-compile -qq
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-jax test-wheel lint docs notebooks dist benchmark constraints install FORCE

demo: .venv/installed
	$(BIN)/rwnn train digits --out runs/demo $(OPTIONS)

# Three workers fill two cores, because many tests wait for a subprocess or for TensorFlow.
test: .venv/installed-test
	$(BIN)/pytest -n 3 --dist loadfile --durations 25

# The tests marked `jax`, in an environment that has no TensorFlow. They use one process,
# because each further worker would compile and import Keras and JAX again.
test-jax: .venv-jax/installed
	KERAS_BACKEND=jax .venv-jax/bin/pytest --kills 1 -m jax $(sort $(dir $(wildcard tests/*/test_*.py)))

# A user's install: plain pip, no constraints, an empty environment outside the checkout.
test-wheel: dist
	directory=$$(mktemp -d) && trap 'rm -rf "$$directory"' EXIT && \
	$(BIN)/python -m venv "$$directory/venv" && \
	"$$directory"/venv/bin/$(PIP_INSTALL) dist/*.whl && \
	cd "$$directory" && \
	venv/bin/rwnn train digits --out run --epochs 1 --limit 200 --length 2 --nodes 3 && \
	test -s run/report.html

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-docs
	$(BIN)/python scripts/stage_docs.py
	$(BIN)/zensical build --clean --strict

notebooks: .venv/installed-test
	$(BIN)/python notebooks/refresh.py

# The sdist, and the wheel from it.
dist: .venv/installed-test
	rm -f dist/keras_rwnn-*
	$(BIN)/python -m build --quiet --no-isolation

benchmark: .venv/installed-benchmarks
	$(BIN)/python scripts/benchmarks/speed.py

# Pin the latest releases that pyproject.toml allows, for every extra and platform.
constraints: .venv-uv/installed
	$(UV) pip compile pyproject.toml --quiet --upgrade --universal --all-extras --group installer \
		--python .venv-uv --python-version $(PYTHON_VERSION) --no-annotate \
		--custom-compile-command 'make constraints' --output-file constraints.txt

# Everything that CI needs. uv unpacks in parallel, and shares files between the environments.
install: .venv/created .venv-jax/installed
	$(UV) pip install --quiet --python .venv $(PINNED) --editable '.[docs,lint,test]'
	touch .venv/installed $(addprefix .venv/installed-,docs lint)
	$(MAKE) .venv/installed-test  # Checks that pip accepts the constraints too.

# The stamp changes only if the environment is missing or was created by another interpreter.
.venv/created .venv-jax/created .venv-uv/created: FORCE
	@interpreter="$(INTERPRETER)"; \
	current=$$(sh scripts/find_python.sh $(PYTHON_VERSION) $(@D)/bin/python); \
	if [ ! -e $@ ] || [ "$$current" != "$$interpreter" ]; then \
		echo "Creating $(@D) with $$interpreter"; \
		"$$interpreter" -m venv --clear $(@D) && touch $@; \
	fi

.venv/installed: .venv/created $(REQUIREMENTS)
	$(BIN)/$(PIP_INSTALL) $(PINNED) --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/$(PIP_INSTALL) $(PINNED) --editable '.[$*]'
	touch $@

.venv-jax/installed: .venv-jax/created .venv-uv/installed $(REQUIREMENTS)
	echo tensorflow > .venv-jax/excludes.txt
	$(UV) pip install --quiet --python .venv-jax $(PINNED) --excludes .venv-jax/excludes.txt \
		--editable '.[jax]' hypothesis ipython pytest pytest-xdist
	touch $@

.venv-uv/installed: .venv-uv/created $(REQUIREMENTS)
	.venv-uv/bin/$(PIP_INSTALL) --constraint constraints.txt uv
	touch $@
