.PHONY: test-suspend

# Needs user namespaces, for a small disk and for a network that has only loopback.
test-suspend: build
	unshare -rnm $(BIN)/python -m benchmarks.isolation \
		$(BIN)/python -m pytest tests/long/suspend.py $(ARGS)
