.PHONY: test-patches test-jax-releases

test-patches: build
	$(BIN)/python -m pytest tests/long/patches.py $(ARGS)

RELEASES ?= $(shell $(BIN)/python -c 'from byway._patches import JAX_RELEASES as r; print(*r)')
CLIENT_TESTS := $(patsubst %,tests/test_%.py,arrays callbacks colocated data differential flusher \
	interrupts patches platform_names porting preemption profile programs resources script_end \
	user_code)

.venv/jax-%/.installed: | .venv/.tools
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) jax==$* jaxlib==$*
	touch $@

# The client and the workers both get the release.
test-jax-releases: build
	set -e; for release in $(RELEASES); do \
		$(MAKE) .venv/jax-$$release/.installed; \
		echo "jax $$release"; \
		PYTHONPATH="$(CURDIR)/.venv/jax-$$release" $(BIN)/python -m pytest $(CLIENT_TESTS) $(ARGS); \
	done
