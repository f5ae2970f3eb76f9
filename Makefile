PYTHON ?= python3
BIN := .venv/bin
NODE_BIN := node_modules/.bin
# Workers with a thread each, as tiny models use one core anyway. On two cores, the third fills the waits for a browser.
# The tests start about a hundred Pythons, which should not each compile kvdemo again.
# Where a test asks for more threads, those must sleep while they wait, as the other workers need the cores.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --dist loadfile --no-loadscope-reorder
BENCH := PYTHONPATH=tests $(BIN)/python  # the benchmarks that open the page share the tests' driver

.PHONY: run test quick lint format soak quality bench page-bench recording examples space gpu

run: .venv/ready
	$(BIN)/python app.py

test: .venv/ready-to-test
	$(PYTEST) -n 3

quick: .venv/ready-to-test
	$(PYTEST) -n 2 -m "not slow and not further"

lint: .venv/ready-to-test node_modules/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(NODE_BIN)/prettier --check kvdemo/web
	$(NODE_BIN)/tsc

format: .venv/ready-to-test node_modules/ready
	$(BIN)/ruff format .
	$(NODE_BIN)/prettier --write --log-level warn kvdemo/web

soak: .venv/ready-to-test
	$(BENCH) benchmarks/soak.py

quality: .venv/ready-to-test
	$(BENCH) -m pytest -p conftest benchmarks/quality.py

bench: .venv/ready
	$(BIN)/python -m kvdemo bench --parts speed steps first-token memory load-memory waiting reuse startup

recording: .venv/ready-to-test
	$(BENCH) benchmarks/recording.py

examples: .venv/ready
	$(BIN)/python benchmarks/record_examples.py
	$(BIN)/python benchmarks/record_lesson.py

# The pretend GPU computes on the CPU, so the rehearsal waits up to half an hour for each step.
space: .venv/ready-to-test
	KVDEMO_TEST_PATIENCE=1800 $(BIN)/python tests/rehearsal.py

page-bench: .venv/ready-to-test
	$(BENCH) benchmarks/page_bench.py

# With the machine's own CUDA build of torch, and its transformers, chardet, pydantic and pytest. It needs no download and no gradio.
gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'No CUDA device was found.')"
	$(PYTHON) -m kvdemo bench --model random-1.7b --contexts 512 8000 --repeats 2 --steps 48 --parts speed opening formats auto --json > gpu-times.json
	$(PYTHON) -m pytest --noconftest -m gpu tests/engine/test_gpu.py

.venv/ready: requirements.txt constraints.txt
	@$(PYTHON) -c "import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 15) else 'kvdemo needs Python 3.11 to 3.14: make PYTHON=python3.12')"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/ready-to-test: .venv/ready pyproject.toml
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@

node_modules/ready: package.json
	@command -v npm >/dev/null || { echo "Checking the JavaScript needs Node.js 20 or later, with npm."; exit 1; }
	npm install --no-package-lock --no-audit --no-fund
	touch $@
