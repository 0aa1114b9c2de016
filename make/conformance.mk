.PHONY: conformance

# Runs in a network namespace that has only loopback, since some of JAX's tests look for a cloud.
conformance: build
	@test -n "$(JAX_TESTS)" || { echo "usage: make conformance JAX_TESTS=path/to/jax/tests"; exit 2; }
	unshare -rn $(BIN)/python -m benchmarks.isolation \
		$(BIN)/python scripts/conformance/compare.py "$(JAX_TESTS)" $(ARGS)
