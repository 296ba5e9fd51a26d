# Each target sets up the virtual environment that it needs. Few of the installed modules are ever
# imported, so they are compiled on first use, and the bytecode must be kept.
unexport PYTHONDONTWRITEBYTECODE
PYTHON ?= python$(shell cat .python-version)
ESTIMATOR_PYTHON ?= python3.11
PYTEST_FLAGS ?= -q -n auto --dist loadscope

.PHONY: demo test test-estimator lint

demo: .venv/has-package
	.venv/bin/python -m tools.demo

test: .venv/has-tests
	.venv/bin/python -m pytest $(PYTEST_FLAGS)

# gensim has no build for Python 3.14, so the comparison with it runs here too.
test-estimator: .venv-estimator/has-tests
	.venv-estimator/bin/python -m pytest $(PYTEST_FLAGS) tests/estimator tests/data/test_vectors.py

lint: .venv/has-tests
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# uv installs these 9 GB in a fifth of pip's time.
.venv/has-package: setup.py .python-version
	$(PYTHON) -m venv --clear .venv
	.venv/bin/python -m pip install -q uv
	.venv/bin/python -m uv pip install -q -e .
	touch $@

.venv/has-tests: .venv/has-package
	.venv/bin/python -m uv pip install -q -e ".[test]"
	touch $@

.venv-estimator/has-tests: setup.py
	$(ESTIMATOR_PYTHON) -m venv --clear .venv-estimator
	.venv-estimator/bin/python -m pip install -q uv
	.venv-estimator/bin/python -m uv pip install -q -e ".[estimator]" \
		gensim hypothesis pytest pytest-xdist
	touch $@
