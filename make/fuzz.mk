# Runs each fuzz target for SECONDS_EACH under a memory cap. A finding is left in fuzz/artifacts.

FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/fuzz_targets/*.rs)))
SECONDS_EACH ?= 600
CARGO_FUZZ ?= target/tools/bin/cargo-fuzz

# Without a sanitizer it builds on stable Rust.
FUZZ_BUILD := --sanitizer none --codegen-units 16
FUZZ_RUN := -max_total_time=$(SECONDS_EACH) -rss_limit_mb=512 -malloc_limit_mb=256 -timeout=30 \
	-dict=fuzz/words.dict -print_final_stats=1 -verbosity=0

.PHONY: fuzz

target/tools/bin/cargo-fuzz:
	cargo install --quiet --debug --locked --root target/tools cargo-fuzz@0.13.2

# The workspace's lock file, so that the versions that are fuzzed are those that ship.
fuzz/Cargo.lock: Cargo.lock
	cp $< $@

fuzz: $(CARGO_FUZZ) fuzz/Cargo.lock
	for target in $(FUZZ_TARGETS); do \
		mkdir -p fuzz/corpus/$$target; \
		test ! -d fuzz/seeds/$$target || cp fuzz/seeds/$$target/* fuzz/corpus/$$target; \
		$(CARGO_FUZZ) run $(FUZZ_BUILD) $$target -- $(FUZZ_RUN) || exit; \
	done
