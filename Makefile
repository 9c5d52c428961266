PYTHON ?= python3
# Further requirements for .venv, such as PINS=torch==2.11.0.
PINS ?=
# Further arguments for pytest, such as ARGS=tests/api or ARGS="-k cancel".
ARGS ?=

PYTEST = -m pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)
# A plain pytest leaves these out, because each needs a process of its own.
OWN_PROCESS = tests/zerogpu tests/simulator_in_process

# $(call run_tests,PYTHON) runs the paths that ARGS names, or else each group of tests, even after a failure.
# pytest's 5 means that it selected nothing, which ARGS may bring about in some of the groups but not in all.
ifneq ($(findstring tests/,$(filter-out -%,$(ARGS)))$(filter tests,$(ARGS)),)
run_tests = $(1) $(PYTEST)
else
run_tests = passed=; failed=; \
	for folder in tests $(OWN_PROCESS); do \
		$(1) $(PYTEST) $$folder && passed=yes || [ $$? = 5 -a -n "$(if $(ARGS),yes)" ] || failed="$$failed $$folder"; \
	done; \
	[ -z "$$failed" ] || { echo "pytest failed in:$$failed"; exit 1; }; \
	[ -n "$$passed" ]
endif

export GRADIO_ANALYTICS_ENABLED = False
export HF_HUB_DISABLE_TELEMETRY = 1
# pip compiles nothing, which halves the set-up, so Python has to keep what it compiles itself.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint test-oldest setup

run: .venv/.runnable
	.venv/bin/python -c "import app; app.demo.launch(inbrowser=True)"

test: setup
	$(call run_tests,.venv/bin/python)

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test-oldest: .venv-oldest/.installed
	$(call run_tests,.venv-oldest/bin/python)

setup: .venv/.installed

# What running needs. The target after it adds what testing needs to the same .venv.
.venv/.runnable: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --no-compile -e . $(PINS)
	touch $@

.venv/.installed: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --no-compile -e ".[dev]" $(PINS)
	touch $@ .venv/.runnable

.venv/bin/python:
	$(PYTHON) -m venv .venv || { rm -f $@; exit 1; }

.venv-oldest/.installed: pyproject.toml | .venv-oldest/bin/python
	.venv-oldest/bin/python -m pip install --no-compile -e ".[dev]" "torch==2.8.*" "triton==3.4.*; sys_platform == 'linux'"
	touch $@

# A pyenv shim runs only the selected version. Where there is no Python 3.10 at all, uv fetches one.
.venv-oldest/bin/python:
	PYENV_VERSION=3.10 python3.10 -m venv .venv-oldest || { \
		rm -rf .venv-oldest && \
		$(PYTHON) -m venv .venv-uv && \
		.venv-uv/bin/python -m pip install uv && \
		.venv-uv/bin/uv venv --seed --python 3.10 .venv-oldest; }
