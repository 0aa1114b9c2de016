.PHONY: checkpoint-faults checkpoint-memory checkpoint-models checkpoint-s3

# Needs user namespaces, for a small disk and for a worker without root's rights.
checkpoint-faults: build
	$(BIN)/python -m pytest tests/long/checkpoint_faults.py $(ARGS)

# Downloads 350 MB from Hugging Face.
checkpoint-models: build
	$(BIN)/python -m pytest tests/long/checkpoint_models.py $(ARGS)

# Needs 12 GiB of memory and 10 GiB of disk.
checkpoint-memory: build
	$(BIN)/python -m benchmarks.checkpoints 10

.venv/seaweedfs/.installed: requirements/seaweedfs.txt | $(BIN)/python
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" \
		--override-channels --channel conda-forge --file $<
	touch $@

ISOLATED := unshare -rn --pid --fork --mount-proc --kill-child $(BIN)/python -m benchmarks.isolation

# Runs in network namespaces that have only loopback, and needs curl and 8 GiB of memory.
checkpoint-s3: export PATH := $(CURDIR)/.venv/seaweedfs/bin:$(PATH)
checkpoint-s3: build .venv/seaweedfs/.installed
	$(ISOLATED) $(BIN)/python -m pytest tests/long/checkpoint_s3.py $(ARGS)
	$(ISOLATED) $(BIN)/python -m pytest tests/long/checkpoint_s3_limits.py $(ARGS)
	$(ISOLATED) $(BIN)/python -m benchmarks.stores
