PYTHON ?= python3
# Further requirements for .venv, such as PINS=torch==2.11.0.
PINS ?=
# Further arguments for pytest, such as ARGS=tests/simulator.
ARGS ?=

PYTEST = -m pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

export GRADIO_ANALYTICS_ENABLED = False
export HF_HUB_DISABLE_TELEMETRY = 1
# pip compiles nothing, which halves the set-up, so Python has to keep what it compiles itself.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint test-oldest setup

run: setup
	.venv/bin/python -c "import app; app.demo.launch(inbrowser=True)"

test: setup
	.venv/bin/python $(PYTEST)

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python $(PYTEST)

setup: .venv/.installed

.venv/.installed: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --no-compile -e ".[dev]" $(PINS)
	touch $@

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
