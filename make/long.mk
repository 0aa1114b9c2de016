LONG_SUITES ?= test-slow test-packaging test-jax-releases test-patches test-frameworks test-everyday \
	test-hosts test-platforms test-schedulers test-many-workers test-page \
	test-calibration-tensorflow checkpoint-faults checkpoint-models checkpoint-s3 test-suspend

.PHONY: test-long test-slow

test-slow: build
	$(BIN)/python -m pytest -m slow $(ARGS)

# Runs every suite even after one has failed, and names those that failed at the end.
test-long: build
	@failed=; for suite in $(LONG_SUITES); do \
		echo "make $$suite"; \
		$(MAKE) --no-print-directory $$suite || failed="$$failed $$suite"; \
	done; \
	test -z "$$failed" || { echo "error: these suites failed:$$failed" >&2; exit 1; }
