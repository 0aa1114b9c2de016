.PHONY: test-frameworks

FRAMEWORKS := $(patsubst %,.venv/frameworks/%,keras maxtext tunix)

.venv/frameworks/%/.installed: requirements/%.txt | .venv/.demo
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D) $(INSTALL) --requirement $<
	touch $@

# Needs user namespaces, and downloads about 1 GB.
test-frameworks: build $(FRAMEWORKS:=/.installed)
	rm -rf .venv/frameworks/wheel
	$(BIN)/maturin build --quiet --out .venv/frameworks/wheel
	set -e; for environment in $(FRAMEWORKS); do \
		$(BIN)/python -m pip --python $$environment $(INSTALL) --force-reinstall \
			.venv/frameworks/wheel/*.whl; \
	done
	$(BIN)/python -m pytest tests/long/frameworks.py $(ARGS)
