.PHONY: test-packaging

# Makes three environments and builds the extension from scratch, so it takes some minutes.
test-packaging: build wheel
	$(BIN)/python -m pytest tests/long/installs.py $(ARGS)
