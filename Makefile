MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
LAYOUT = --data-parallel-size 4 --enable-expert-parallel
CACHE = --quantization wint8 --arch 80 --cache-dir $(DEMO)/cache

# Two interpreters: the project's own, and the newest that Paddle has a build for. Either can be given to make.
PADDLE_VERSIONS = 3.13 3.12 3.11 3.10
ifeq ($(origin PYTHON),undefined)
PYTHON := $(or $(shell tools/find_python.sh $$(cat .python-version) 3.15 $(PADDLE_VERSIONS)),python3)
endif
ifeq ($(origin PADDLE_PYTHON),undefined)
PADDLE_PYTHON := $(shell tools/find_python.sh $(PADDLE_VERSIONS))
endif
NO_PADDLE = Paddle needs Python $(lastword $(PADDLE_VERSIONS)) to $(firstword $(PADDLE_VERSIONS)), and none was found on PATH, under pyenv or under uv

# The oldest Python that the package supports, and the newest.
WHEEL_VERSIONS = 3.10 3.15

ifneq ($(PADDLE_PYTHON),)
FRAMEWORK = paddle
DEMO_EXTRAS = hub,cpu
else
FRAMEWORK = numpy
DEMO_EXTRAS = hub
endif
DEMO = .venv/demo-$(FRAMEWORK)
TEST = .venv/test
PADDLE = .venv/paddle
BENCHMARK = .venv/benchmark
REQUIREMENTS = $(wildcard requirements/*.txt)
INSTALL = install --quiet
PYTEST = -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-core test-paddle test-wheel lint benchmark gpu clean needs-paddle

demo: $(DEMO)/installed
	$(if $(PADDLE_PYTHON),,@echo "Loading NumPy arrays: $(NO_PADDLE).")
	$(DEMO)/bin/fd-loader inspect "$(MODEL)" $(LAYOUT)
	$(DEMO)/bin/fd-loader load "$(MODEL)" $(LAYOUT) --framework $(FRAMEWORK)
	$(DEMO)/bin/python tools/build_cache.py "$(MODEL)" $(LAYOUT) $(CACHE)
	$(DEMO)/bin/fd-loader load "$(MODEL)" $(LAYOUT) $(CACHE) --framework $(FRAMEWORK)

test: test-core $(if $(PADDLE_PYTHON)$(REQUIRE_PADDLE),test-paddle)
	$(if $(PADDLE_PYTHON),,@echo "Skipped the tests in tests/with_paddle: $(NO_PADDLE).")

test-core: $(TEST)/installed
	$(TEST)/bin/python $(PYTEST) $(if $(PADDLE_PYTHON),--ignore tests/with_paddle) $(ARGS)

test-paddle: $(PADDLE)/installed
	$(PADDLE)/bin/python $(PYTEST) tests/with_paddle $(ARGS)

test-wheel: $(TEST)/installed
	$(TEST)/bin/python tests/installed_wheel.py $(WHEEL_VERSIONS)

lint: $(TEST)/installed
	$(TEST)/bin/ruff check .
	$(TEST)/bin/ruff format --check .
	$(TEST)/bin/mypy
	$(TEST)/bin/lint-imports

benchmark: $(BENCHMARK)/installed
	$(BENCHMARK)/bin/python tools/benchmark.py $(ARGS)

gpu: $(BENCHMARK)/installed
	$(BENCHMARK)/bin/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no CUDA device")'
	$(BENCHMARK)/bin/python -m pytest tests/test_gpu.py
	-$(BENCHMARK)/bin/pip $(INSTALL) instanttensor==0.2.3
	$(BENCHMARK)/bin/python tools/benchmark.py gpu $(ARGS)

clean:
	rm -rf .venv build *.egg-info

needs-paddle:
	$(if $(PADDLE_PYTHON),,$(error $(NO_PADDLE); install one, or give its path as PADDLE_PYTHON))

$(DEMO)/installed: setup.py .python-version
	"$(or $(PADDLE_PYTHON),$(PYTHON))" -m venv --clear $(@D)
	$(@D)/bin/pip $(INSTALL) -e ".[$(DEMO_EXTRAS)]"
	touch $@

$(TEST)/installed: setup.py .python-version $(REQUIREMENTS)
	"$(PYTHON)" -m venv --clear $(@D)
	$(@D)/bin/pip $(INSTALL) -e ".[hub]" -r requirements/test.txt
	touch $@

$(PADDLE)/installed $(BENCHMARK)/installed: .venv/%/installed: setup.py $(REQUIREMENTS) | needs-paddle
	"$(PADDLE_PYTHON)" -m venv --clear $(@D)
	$(@D)/bin/pip $(INSTALL) -e ".[hub]" -r requirements/$*.txt
	$(@D)/bin/pip $(INSTALL) --no-deps -r requirements/no-deps.txt
	touch $@
