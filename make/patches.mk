.PHONY: test-patches test-jax-releases

test-patches: build
	$(BIN)/python -m pytest tests/long/patches.py $(ARGS)

RELEASES ?= $(shell $(BIN)/python -c 'from byway._patches import JAX_RELEASES as r; print(*r)')
CLIENT_TESTS := $(patsubst %,tests/core/test_%.py,arrays programs resources) \
	$(patsubst %,tests/client/test_%.py,callbacks colocated data differential direct flusher \
		interrupts packing patches platform_names porting script_end user_code) \
	tests/deploy/test_preemption.py tests/features/test_profile.py

.venv/jax-%/.installed: | .venv/.demo
	$(BIN)/python -m pip $(INSTALL) --target $(@D) jax==$* jaxlib==$*
	touch $@

# The client and the workers both get the release.
test-jax-releases: build
	$(MAKE) $(RELEASES:%=.venv/jax-%/.installed)
	set -e; for release in $(RELEASES); do \
		echo "jax $$release"; \
		PYTHONPATH="$(CURDIR)/.venv/jax-$$release" $(BIN)/python -m pytest $(CLIENT_TESTS) $(ARGS); \
	done
