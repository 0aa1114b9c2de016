.PHONY: test-everyday

test-everyday: build
	$(BIN)/python -m pytest tests/long/everyday.py $(ARGS)
