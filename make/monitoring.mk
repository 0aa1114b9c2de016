.PHONY: test-page

# The status page in headless Chromium. SCREENSHOT=docs/status-page.png renews the picture.
test-page: build
	test -n "$$CHROMIUM" || command -v chromium >/dev/null || \
		{ apt-get update && apt-get install --yes --no-install-recommends chromium fonts-dejavu-core; }
	$(BIN)/python -m pytest tests/long/status_page.py $(ARGS)
