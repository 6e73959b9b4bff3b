PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
LAYOUT = --data-parallel-size 4 --enable-expert-parallel
CACHE = --quantization wint8 --arch 80 --cache-dir $(DEMO)/cache

DEMO = .venv/demo
TEST = .venv/test

.PHONY: demo test lint benchmark gpu clean

demo: $(DEMO)/installed
	$(DEMO)/bin/fd-loader inspect "$(MODEL)" $(LAYOUT)
	$(DEMO)/bin/fd-loader load "$(MODEL)" $(LAYOUT) --framework paddle
	$(DEMO)/bin/python tools/build_cache.py "$(MODEL)" $(LAYOUT) $(CACHE)
	$(DEMO)/bin/fd-loader load "$(MODEL)" $(LAYOUT) $(CACHE) --framework paddle

test: $(TEST)/installed
	$(TEST)/bin/python -m pytest $(ARGS)

lint: $(TEST)/installed
	$(TEST)/bin/ruff check .
	$(TEST)/bin/ruff format --check .
	$(TEST)/bin/mypy
	$(TEST)/bin/lint-imports

benchmark: $(TEST)/installed
	$(TEST)/bin/pip install --quiet -r requirements/benchmark.txt
	$(TEST)/bin/python tools/benchmark.py $(ARGS)

gpu: $(TEST)/installed
	$(TEST)/bin/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no CUDA device")'
	$(TEST)/bin/python -m pytest tests/test_gpu.py
	$(TEST)/bin/pip install --quiet -r requirements/benchmark.txt
	-$(TEST)/bin/pip install --quiet instanttensor==0.2.2
	$(TEST)/bin/python tools/benchmark.py gpu $(ARGS)

clean:
	rm -rf .venv build *.egg-info

$(DEMO)/installed: setup.py
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install --quiet --no-compile -e ".[cpu,hub]"
	touch $@

$(TEST)/installed: setup.py requirements/test.txt requirements/no-deps.txt
	$(PYTHON) -m venv $(TEST)
	$(TEST)/bin/pip install --quiet --no-compile -e ".[hub]" -r requirements/test.txt
	$(TEST)/bin/pip install --quiet --no-compile --no-deps -r requirements/no-deps.txt
	touch $@
