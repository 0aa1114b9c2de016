.PHONY: test-hosts

# Client, controller and workers in network namespaces of their own. Needs user namespaces.
test-hosts: export PATH := $(PATH):/usr/sbin:/sbin
test-hosts: build
	{ command -v ip && command -v nft; } >/dev/null || \
		{ apt-get update && apt-get install --yes --no-install-recommends iproute2 nftables; }
	unshare -rn $(BIN)/python -m pytest tests/long/hosts.py $(ARGS)
