.PHONY: test-gpu test-platforms has-gpu

# The major version of CUDA: 12 for a driver older than 580.
CUDA ?= 13

# Beside the environment and not in it, so that the other tests stay on the CPU.
INSTALL_BESIDE = $(BIN)/python -m pip install --quiet --upgrade --target $(@D)
JAXLIB = $$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')

has-gpu:
	@test -e /dev/nvidiactl -o -e /dev/dxg || { echo "error: this machine has no NVIDIA GPU" >&2; exit 1; }

.venv/cuda$(CUDA)/.installed: .venv/.tools | has-gpu
	$(INSTALL_BESIDE) "jax-cuda$(CUDA)-plugin[with-cuda]==$(JAXLIB)"
	touch $@

test-gpu: has-gpu build .venv/cuda$(CUDA)/.installed
	PYTHONPATH="$(CURDIR)/.venv/cuda$(CUDA)" $(BIN)/python -m pytest tests/long/gpu.py $(ARGS)

.venv/cuda-client/.installed: .venv/.tools
	$(INSTALL_BESIDE) --no-deps "jax-cuda13-plugin==$(JAXLIB)" "jax-cuda13-pjrt==$(JAXLIB)" \
		'nvidia-cudnn-cu13>=9.12,<10'
	touch $@

# Needs no GPU, and downloads 700 MB.
test-platforms: build .venv/jax-0.11.2/.installed .venv/cuda-client/.installed
	$(BIN)/python -m pytest tests/long/platforms.py $(ARGS)
