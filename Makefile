# docs/contributing.md says what each target does and installs.

export PATH := $(CURDIR)/.venv/bin:$(PATH):$(CURDIR)/.cache/tools/usr/bin:$(CURDIR)/.cache/tools/bin:$(CURDIR)/.cache/act/bin

VENV := .venv/.ready
TOOLS := .cache/tools/.ready
WHEELHOUSE := .cache/wheelhouse/.ready

.PHONY: test lint demo bench faults pins

test: lint $(WHEELHOUSE)
	@scripts/setup-deploy
	scripts/testbed pytest --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

lint: $(VENV) $(TOOLS)
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo
	shellcheck --severity warning --external-sources --source-path scripts scripts/* deploy/*.sh .ci/run

demo: $(VENV)
	@scripts/demo

bench: $(VENV)
	@scripts/setup act
	@scripts/testbed python -m benchmarks $(ARGS)

faults: $(VENV) $(TOOLS)
	@scripts/testbed python -m benchmarks.faults $(ARGS)

pins:
	@scripts/setup pins

$(VENV): pyproject.toml constraints.txt
	@scripts/setup venv
	@touch $@

$(TOOLS): scripts/setup
	@scripts/setup tools
	@touch $@

$(WHEELHOUSE): $(VENV)
	@scripts/setup wheelhouse
	@touch $@
