.PHONY: chaos

# With ARGS=--recovery=off, the script gets exceptions and recovers by itself.
chaos: build
	$(BIN)/python -m scripts.chaos $(ARGS)
