.PHONY: test-gpu test-platforms has-gpu

# The major version of CUDA: 12 for a driver older than 580.
CUDA ?= 13

has-gpu:
	@test -e /dev/nvidiactl -o -e /dev/dxg || { echo "error: this machine has no NVIDIA GPU" >&2; exit 1; }

# Beside the environment and not in it, so that the other tests stay on the CPU.
.venv/cuda%/.installed: requirements/cuda%.txt | .venv/.demo
	rm -rf $(@D)
	$(BIN)/python -m pip $(INSTALL) --target $(@D) --requirement $<
	touch $@

test-gpu: has-gpu build .venv/cuda$(CUDA)/.installed
	PYTHONPATH="$(CURDIR)/.venv/cuda$(CUDA)" $(BIN)/python -m pytest tests/long/gpu.py $(ARGS)

# Needs no GPU, and downloads 700 MB. It also runs the cases of test-gpu, on simulated GPUs.
test-platforms: build .venv/jax-0.11.2/.installed .venv/cuda-client/.installed
	$(BIN)/python -m pytest tests/long/platforms.py $(ARGS)
	TEST_PLATFORM=simulated $(BIN)/python -m pytest tests/long/gpu.py $(ARGS)
