# Resolves the dependency groups of pyproject.toml into requirements/. A pin that still fits is kept,
# unless ARGS has --upgrade or --upgrade-package=NAME.

RESOLVE := $(BIN)/uv pip compile --quiet --no-annotate --custom-compile-command "make pins" \
	--python-version 3.12 --python-platform x86_64-manylinux_2_28
pin = $(RESOLVE) --group $(1) --output-file requirements/$(1).txt $(ARGS)

.PHONY: pins

# The demo shares .venv with `dev`. A client without a GPU needs none of cuDNN's dependencies.
pins: .venv/.uv
	set -e; for group in dev tensorflow keras maxtext tunix old-client cuda12 cuda13 uv wheel; do \
		$(call pin,$$group); \
	done
	$(call pin,demo) --constraint requirements/dev.txt
	$(call pin,cuda-client) --no-deps
