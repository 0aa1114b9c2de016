.PHONY: idle scaling-plot test-many-workers

# The do-nothing server, the simulated workers and the bare TLS stream.
idle:
	cargo build --locked --release --quiet -p byway-idle

bench: idle

scaling-plot: build idle
	$(BIN)/python -m benchmarks.scale docs/scaling.png

# Needs 6 GiB of memory.
test-many-workers: build
	$(BIN)/python -m pytest tests/long/many_workers.py $(ARGS)
