.PHONY: soak

# Trains for 30 minutes on byway, and as long on multi-controller JAX. ARGS takes --minutes, --seed
# and --only byway|peer. Needs a C++ compiler, and user namespaces for the peer.
soak: build
	$(BIN)/python -m scripts.soak $(ARGS)
