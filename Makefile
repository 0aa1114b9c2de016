# Every target sets up what it needs in .venv, from Rust, make and any Python 3.

BIN := .venv/bin
SOURCES := pyproject.toml Cargo.toml Cargo.lock $(shell find crates -type f)

# Installs exactly what a file in requirements/ lists.
INSTALL := install --quiet --no-deps

export PYO3_PYTHON := $(CURDIR)/$(BIN)/python

.PHONY: build demo test lint bench wheel clean

# The targets share one environment, and many of the tests measure time.
.NOTPARALLEL:

build: .venv/.dev .venv/.built

$(BIN)/python:
	test -x $@ || "$$(python3 scripts/find_python.py)" -m venv --clear .venv

.venv/.demo .venv/.dev .venv/.uv .venv/.wheel: .venv/.%: requirements/%.txt | $(BIN)/python
	$(BIN)/python -m pip $(INSTALL) --requirement $<
	touch $@

# Without --group, maturin would install the whole `dev` group.
.venv/.built: $(SOURCES) | .venv/.demo
	env -u CONDA_PREFIX VIRTUAL_ENV="$(CURDIR)/.venv" PIP_QUIET=1 \
		$(BIN)/maturin develop --release --quiet --group demo
	touch $@

demo: .venv/.built
	$(BIN)/byway run --workers 2 --devices-per-worker 2 -- \
		$(BIN)/python examples/train_lm.py --kill-worker $(ARGS)

test: build
	cargo test --locked --workspace --exclude byway-python
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/.dev
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: build
	$(BIN)/python -m benchmarks $(ARGS)

# zig links against glibc 2.28, whatever this machine has, and maturin refuses any newer symbol.
# It would also link an unwinder of its own. At exit, Python ends a daemon thread by unwinding it
# with libgcc's, and a process that mixes the two crashes.
wheel: .venv/.demo .venv/.wheel
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/maturin build --zig --compatibility manylinux_2_28 \
		--target-dir target/wheel --out dist -- -C link-arg="$$(cc -print-file-name=libgcc_s.so.1)"

# The long suites, and the targets that are seldom needed.
include $(wildcard make/*.mk)

clean:
	rm -rf .venv target dist python/byway/_native.*.so
