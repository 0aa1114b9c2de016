.PHONY: test-schedulers

# Runs a real Ray, and a real Slurm if it is installed, in a network namespace that has only loopback.
test-schedulers: build
	unshare $$(test $$(id -u) = 0 || echo -r) -nu $(BIN)/python -m benchmarks.isolation \
		$(BIN)/python -m pytest tests/long/on_ray.py tests/long/on_slurm.py $(ARGS)
