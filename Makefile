PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal
# ddtrace's plugin would start a tracer in pytest itself, which reports to its default address.
NO_PLUGINS := PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -q
# The tests that touch httpx's own classes and logs. Sume's SDK works only with httpx 0.28.
ON_HTTPX := -m 'not slow' -k 'not test_requests.py and not urllib and not sume_sdk' \
	tests/adapters tests/transfers tests/calls/test_bad_replies.py tests/calls/test_errors.py \
	tests/redaction/test_exceptions.py tests/redaction/test_http_libraries.py

.PHONY: demo test slow lint matrix backends frameworks bench simulate soak

demo: $(VENV)/.demo
	@$(BIN)/sume-transport demo

# With no Redis or Postgres installed, their tests are skipped, and the summary says so.
test: $(VENV)/.dev
	$(PYTEST) -m 'not slow'

slow: $(VENV)/.dev
	$(PYTEST) -m slow

# import-linter is kept apart because it brings rich, which httpx would import in every test.
lint: $(VENV)/.dev $(VENV)/import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=$(VENV)/import-linter $(VENV)/import-linter/bin/lint-imports --no-cache --no-logo

# `make test` runs on httpx 0.28, which Sume's SDK needs. These are the other two.
# Then sentry-sdk 2.x, and rich, which is kept apart because httpx would import it in every test.
# So are Logfire and ddtrace, which would load plugins into pytest, and Jupyter, which is large.
matrix: $(VENV)/.dev $(addprefix $(VENV)/,httpx-0.29 sentry-2 sentry-2.40 rich logfire ddtrace jupyter)
	PYTHONPATH=$(abspath $(VENV))/httpx-0.29 $(PYTEST) $(ON_HTTPX)
	SUME_TEST_LIBRARY=httpx2 $(PYTEST) $(ON_HTTPX)
	PYTHONPATH=$(abspath $(VENV))/sentry-2 $(PYTEST) tests/redaction/test_sentry.py
	PYTHONPATH=$(abspath $(VENV))/sentry-2.40 $(PYTEST) tests/redaction/test_sentry.py
	PYTHONPATH=$(abspath $(VENV))/rich $(PYTEST) tests/redaction/test_other_loggers.py
	PYTHONPATH=$(abspath $(VENV))/logfire $(PYTEST) tests/host/test_providers.py -k logfire
	PYTHONPATH=$(abspath $(VENV))/logfire $(NO_PLUGINS) tests/redaction/test_tracers.py -k logfire
	PYTHONPATH=$(abspath $(VENV))/ddtrace $(NO_PLUGINS) tests/redaction/test_tracers.py -k ddtrace
	PYTHONPATH=$(abspath $(VENV))/jupyter $(NO_PLUGINS) tests/money/test_progress.py -k notebook

# Each backend's real SDK, and a real Prometheus, with every endpoint on loopback.
backends: export SUME_TEST_BACKENDS = 1
backends: $(VENV)/.dev $(addprefix $(VENV)/,logfire ddtrace langfuse sentry-2 prometheus)
	PYTHONPATH=$(abspath $(VENV))/logfire $(NO_PLUGINS) tests/telemetry/test_backends.py -k logfire
	PYTHONPATH=$(abspath $(VENV))/ddtrace $(NO_PLUGINS) tests/telemetry/test_backends.py -k datadog
	PYTHONPATH=$(abspath $(VENV))/langfuse $(NO_PLUGINS) tests/telemetry/test_backends.py -k langfuse
	PYTHONPATH=$(abspath $(VENV))/sentry-2 $(NO_PLUGINS) tests/telemetry/test_backends.py -k sentry
	$(NO_PLUGINS) tests/telemetry/test_backends.py -k sentry
	PYTHONPATH=$(abspath $(VENV))/prometheus $(NO_PLUGINS) tests/telemetry/test_alerts.py

# The frameworks' recipes in docs/recipes.md, each on its real framework. None may be skipped here.
frameworks: $(VENV)/.dev $(VENV)/frameworks
	SUME_TEST_FRAMEWORKS=1 PYTHONPATH=$(abspath $(VENV))/frameworks $(NO_PLUGINS) tests/frameworks

bench: $(VENV)/.dev
	$(BIN)/python -m pip install -q --disable-pip-version-check -e '.[bench]'
	$(BIN)/python -m benchmarks

simulate: $(VENV)/.dev
	$(BIN)/python -m tests.simulation 20000

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak 150

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e '.[otel]'
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e '.[dev]'
	@touch $@ $(VENV)/.demo

$(VENV)/httpx-0.29: | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-deps --target $@ 'httpx==0.29.*'

$(VENV)/sentry-2 $(VENV)/sentry-2.40: $(VENV)/sentry-%: | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-deps --target $@ 'sentry-sdk==$*.*'

$(VENV)/import-linter $(VENV)/rich: $(VENV)/%: | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-warn-conflicts --target $@ $*

# It brings its own copy of OpenTelemetry's API, which has to match the SDK of the `dev` extra.
$(VENV)/ddtrace: | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-warn-conflicts --target $@ \
		ddtrace 'opentelemetry-api==1.45.*'

$(VENV)/frameworks: | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-warn-conflicts --target $@ \
		tenacity joblib ipykernel jupyter-client prefect langgraph langgraph-checkpoint-sqlite \
		'opentelemetry-api==1.45.*'

$(VENV)/jupyter: | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-warn-conflicts --target $@ \
		ipykernel nbclient

$(VENV)/langfuse: | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-deps --target $@ langfuse backoff

$(VENV)/prometheus: | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-deps --target $@ \
		opentelemetry-exporter-prometheus==0.66b2 prometheus-client

$(VENV)/logfire: | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-deps --target $@ logfire-sdk executing
