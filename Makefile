PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

.PHONY: run test lab export outputs bench site findings

run: $(READY)  ## An account of a bundled model; pass options as ARGS="--model tiny-natural"
	@$(BIN)/scit explain $(ARGS)

test: $(READY)  ## Lint, types, the export check, every test and every notebook
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

lab: $(READY)  ## Open the tour in JupyterLab
	$(BIN)/jupyter lab nbs/00_start/10_tour.ipynb

export: $(READY)  ## Write scit/ from the notebooks
	$(BIN)/ruff format -q
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

outputs: export  ## Run notebooks and store their outputs: make outputs NBS=nbs/04_engine/30_engine.ipynb
	PATH="$(CURDIR)/$(BIN):$$PATH" SCIT_PROGRESS=0 HF_HUB_DISABLE_PROGRESS_BARS=1 $(BIN)/jupyter execute --inplace $(or $(NBS),nbs/*/*.ipynb)
	$(BIN)/nbdev-clean

site: $(READY)  ## The book and the API reference, in _site/; needs Quarto
	$(BIN)/python book/build.py

# Without the file $(SVAMP), the word problems are made up. Each script's --help lists its parts.
bench: $(READY)  ## The figures of docs/performance.md; takes hours, on an idle machine
	$(BIN)/python benchmarks/engine.py $(addprefix --questions ,$(wildcard $(SVAMP)))
	$(BIN)/python benchmarks/commands.py $(addprefix --problems ,$(wildcard $(SVAMP)))
	for name in verdict heads trace addition; do $(BIN)/python benchmarks/$$name.py || exit; done

# The tables of each study that are kept in outputs/findings/, for its notebook in nbs/findings/.
calibration := calibration errors_by_n
mechanism := claims
routes-calibration := claims coverage
routes := routes
gpt2-carrier := verdicts localization controls corruption beside_paper layer_blocks windows
loops := reached held inputs
depth := mechanism carrier_split
carrier-map := verdicts carrier_split localization controls reach first_log routes
training-curves := curves milestones
STUDIES ?= training-curves calibration mechanism routes-calibration routes loops depth gpt2-chain gpt2-carrier carrier-map convergence

findings: $(STUDIES:%=findings-%)  ## Rerun studies, resumably: make findings STUDIES=calibration

findings-%: $(READY)
	$(BIN)/scit grid $* --out outputs/$*
	mkdir -p outputs/findings/$*
	cp $(patsubst %,outputs/$*/tables/%.csv,$($*)) outputs/findings/$*/
	$(MAKE) outputs NBS=nbs/findings/$*.ipynb

findings-gpt2-chain: $(READY)
	set -e; for name in gpt2-chain gpt2-tally; do out=outputs/$$name; \
		$(BIN)/scit train $$name --out $$out/$$name; \
		$(BIN)/scit usage --model $$out/$$name --quick --out $$out/usage; \
		$(BIN)/scit run --model $$out/$$name --out $$out/verdict; \
		$(BIN)/scit trace --model $$out/$$name --n 128 --quick --out $$out/trace; \
		cp $$out/$$name/log.csv $$out/usage/usage.json $$out/usage/tables/replacements.csv \
			$$out/verdict/verdict.json $$out/trace/trace.json $$out/trace/tables/*.csv outputs/findings/$$name/; \
	done
	$(MAKE) outputs NBS=nbs/findings/gpt2-chain.ipynb

findings-convergence: $(READY)
	$(BIN)/python -c "from scit.addition.follow_ups import write_findings as w; w('outputs/convergence', 'outputs/findings/convergence')"
	$(MAKE) outputs NBS=nbs/findings/convergence.ipynb

# The benchmarks are not part of this project, so name your copy. A verdict is kept without its example.
SVAMP ?= SVAMP.json
GSM8K ?= test.jsonl
KEEP_VERDICT = $(BIN)/python -c "import json, sys; r = json.load(sys.stdin); del r['example']; json.dump(r, sys.stdout, indent=1)" \
	< outputs/$(@:findings-%=%)/verdict.json > outputs/findings/$(@:findings-%=%)/verdict.json

findings-soft-svamp: $(READY)
	$(BIN)/scit run --model HuggingFaceTB/SmolLM2-360M-Instruct --latent soft --steps 96 \
		--dtype bfloat16 --problems "$(SVAMP)" --solved --n 48 --out outputs/soft-svamp
	$(KEEP_VERDICT)
	$(MAKE) outputs NBS=nbs/00_start/20_benchmark.ipynb

findings-written-svamp: $(READY)
	$(BIN)/python nbs/findings/written_tables.py "$(SVAMP)" $(ARGS)
	$(MAKE) outputs NBS=nbs/findings/written.ipynb

findings-soft-gsm8k: $(READY)
	awk -F'<<' 'NF == 3' "$(GSM8K)" > outputs/two-steps.jsonl
	$(BIN)/scit run --model HuggingFaceTB/SmolLM2-1.7B-Instruct --latent soft --steps 128 \
		--problems outputs/two-steps.jsonl --solved --n 48 --out outputs/soft-gsm8k
	$(KEEP_VERDICT)
	$(MAKE) outputs NBS=nbs/findings/soft-gsm8k.ipynb

$(READY): settings.ini constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
