# Each target sets up what it needs in .venv. To use an environment of your own instead:
#   make test PYTHON=python
VENV := .venv
PYTHON := $(VENV)/bin/python
SANITIZER := compute-sanitizer
# More arguments for the demo, the benchmark or pytest, such as ARGS="-k golden".
ARGS :=

ifeq ($(origin PYTHON),file)
FOR_SAMPLES := $(VENV)/.has-samples
FOR_DEV := $(VENV)/.has-dev
FOR_DOCS := $(VENV)/.has-docs
endif

.PHONY: demo test bench docs lint sanitize

demo: $(FOR_SAMPLES)
	$(PYTHON) samples/digits.py $(ARGS)

test: $(FOR_DEV)
	$(PYTHON) -m pytest $(ARGS)

bench: $(FOR_DEV)
	$(PYTHON) -m benchmarks.run $(ARGS)

docs: $(FOR_DOCS)
	$(PYTHON) -m sphinx --fail-on-warning docs build/docs

# The checkers need the package as one tree, as it is in a wheel, so they read a copy. PathFinder
# goes first so that import-linter finds that copy and not the editable install.
lint: $(FOR_DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -R toolkit/stepgraph build/lint && cp -R passes build/lint/stepgraph
	$(PYTHON) -m mypy build/lint/stepgraph
	$(PYTHON) -c "import sys; from importlib.machinery import PathFinder; \
	  from importlinter.cli import lint_imports_command; sys.path.insert(0, 'build/lint'); \
	  sys.meta_path.insert(0, PathFinder); lint_imports_command(['--no-cache'])"

# Without torch's caching allocator, an access past the end of a tensor is one past an allocation.
WATCH = PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) --error-exitcode 1 --kernel-name kns=stepgraph
sanitize: $(FOR_DEV)
	$(WATCH) --tool memcheck $(PYTHON) -m tests.ops.sanitize $(ARGS)
	$(WATCH) --tool racecheck $(PYTHON) -m tests.ops.sanitize $(ARGS)

$(VENV)/bin/python:
	python3 -m venv $(VENV)

# Python sources are live in an editable install; the kernels are rebuilt when they change. They
# compile while the libraries are unpacked, which takes one core and as long.
$(VENV)/.has-%: pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/*/*) | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet 'pip>=26.3'
	$(PYTHON) -m pip install --no-deps --editable . & \
	  $(PYTHON) -m pip install --only-deps '.[$*]'; status=$$?; wait $$! && exit $$status
	touch $(sort $@ $(FOR_SAMPLES))
