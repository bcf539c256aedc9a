VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS := deploy/constraints.txt
UV := .uv/bin/uv
# `make gpu` installs nothing: without .venv it uses the host's own Python and PyTorch.
PYTHON ?= $(if $(wildcard $(VENV)/.installed),$(BIN)/python,python3)
# The tests start dozens of processes, and each would compile every module that it imports.
unexport PYTHONDONTWRITEBYTECODE
# The linters run beside the tests, and apt-get beside uv.
MAKEFLAGS += --jobs=2
# Without reordering, the few long tests start early and not last.
# pytest would recompile each package that offers a plugin, and huggingface_hub is large.
PYTEST = OMP_NUM_THREADS=1 $(1)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder \
  --disable-plugin-autoload -p xdist -p hypothesispytest
# The editable install's import hook loses to any directory named ucda, such as this clone seen from its parent.
# A package on sys.path does not, and this entry holds no other name.
LINK_PACKAGE = mkdir -p $(1)/checkout && ln -sfn "$(CURDIR)/ucda" $(1)/checkout/ucda && \
  echo ../../../checkout > "$$(echo $(1)/lib/python3*/site-packages)/ucda-checkout.pth"
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iucda/common/protocol/generated=proto --python_out=$(1) --pyi_out=$(1) proto/*.proto

.PHONY: install demo quick test pytest test-oldest gpu faults system-packages lint proto lock

# Compiling every module takes a minute, so the tests leave it to their imports.
install: export UV_COMPILE_BYTECODE = 1
install: $(VENV)/.installed

# Outside the checkout, because a pyenv shim fails where .python-version names a version that it lacks.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet --constraint $(CONSTRAINTS) uv

# uv finds the interpreter that .python-version names, or downloads it.
$(VENV)/.python-version: .python-version | $(UV)
	$(UV) venv --quiet --clear $(VENV)
	cp $< $@

$(VENV)/.installed: $(VENV)/.python-version pyproject.toml $(CONSTRAINTS) | $(UV)
	$(UV) pip install --quiet --python $(VENV) --constraint $(CONSTRAINTS) --editable ".[all,dev]"
	$(call LINK_PACKAGE,$(VENV))
	touch $@

demo: install
	$(BIN)/ucda demo

quick: lint
	$(call PYTEST,$(BIN)) tests/unit

test: pytest lint

pytest: system-packages $(VENV)/.installed
	$(call PYTEST,$(BIN))

test-oldest: system-packages | $(UV)
	$(UV) venv --quiet --clear build/oldest
	$(UV) pip install --quiet --python build/oldest --resolution lowest-direct --editable ".[all,dev]"
	$(call LINK_PACKAGE,build/oldest)
	$(call PYTEST,build/oldest/bin)

gpu:
	@$(PYTHON) -m tests.gpu

faults: system-packages install
	$(BIN)/pytest -v -rs tests/e2e/faults

system-packages:
	@sh tests/install-system-packages.sh

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call PROTOC,$$fresh) && \
	  diff -r -x __init__.py -x __pycache__ "$$fresh/ucda/common/protocol/generated" common/protocol/generated || \
	  { echo "common/protocol/generated does not match proto/: run 'make proto'"; exit 1; }

proto: install
	$(call PROTOC,.)

lock: | $(UV)
	pins=$$($(UV) pip compile --quiet pyproject.toml --extra all --extra dev --no-header --no-annotate \
	  --python-version $$(cat .python-version) --python-platform x86_64-manylinux_2_36) && \
	  printf '# For Python %s. Written by `make lock`.\n%s\n' $$(cat .python-version) "$$pins" > $(CONSTRAINTS)
