.PHONY: tensorflow test-calibration-tensorflow

tensorflow: .venv/tensorflow/.installed

.venv/tensorflow/.installed: requirements/tensorflow.txt | .venv/.demo
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D) $(INSTALL) --requirement $<
	touch $@

bench: tensorflow

test-calibration-tensorflow: build tensorflow
	$(BIN)/python -m pytest tests/long/calibration_tensorflow.py $(ARGS)
