FILE ?= examples/orders.jsonl
BENCH ?= --chart docs/performance.svg
BASE ?= main
RELEASED ?= b50dd3f
SEEDS ?= 100000
export FILE
TARGET := $(or $(CARGO_TARGET_DIR),target)
SERVICES := bash integration/services/services.sh

.PHONY: help run test services services-stop services-remove simulate mutants chaos versions bench lint release-check

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

run: ## Apply a file of orders through a SQLite inbox, with no server (FILE=your.jsonl)
	@cargo run --locked -p onceward-examples --no-default-features --bin orders-embedded -- "$$FILE"

test: services ## Start the servers and run every test
	cargo test --locked --workspace --all-features -- --test-threads 4

services: ## Install and start the servers
	$(SERVICES) start

services-stop: ## Stop the servers
	$(SERVICES) stop

services-remove: ## Stop the servers and delete their data
	$(SERVICES) remove

simulate: ## Run the simulation on SEEDS seeds, or replay one (SEED=n)
	SEEDS=$(SEEDS) cargo test --locked --release -p onceward-testkit --test kit -- --nocapture simulation::every_seed

mutants: ## Break the scheduler, the offsets and the outbox in small ways, and list what no test notices
	bash integration/mutants.sh

chaos: services ## Run the full crash matrix and print its tables (CHAOS='--only clusters --rounds 1')
	cargo build --locked --release --workspace --bins
	$(TARGET)/release/chaos --released "$$(bash integration/release/build-released.sh $(RELEASED))" $(CHAOS)

versions: services-stop ## Run the tests on the oldest servers that the manual names
	ONCEWARD_VERSIONS=oldest bash -c 'trap "$(SERVICES) stop" EXIT; $(MAKE) test'

bench: ## Measure against hand-written loops and a peer (BENCH='--only orders --runs 3')
	cargo build --locked --release --workspace --bins
	cargo build --locked --release --manifest-path integration/peer/Cargo.toml --target-dir $(TARGET)
	$(SERVICES) start kafka rabbitmq nats sqs postgres mysql
	$(SERVICES) stop rocketmq # It is in no row, and keeps a core busy while idle.
	$(TARGET)/release/bench $(BENCH)

release-check: ## Check the packages, and the API against a commit (BASE=main ONLY='api licences')
	bash integration/release/check.sh '$(BASE)' $(ONLY)

lint: ## Check the layers, formatting, lints, docs, scripts, the Dockerfile and the Compose file
	.ci/layers
	cargo fmt --all --check
	rustfmt --check --edition 2024 integration/peer/src/main.rs
	cargo clippy --locked --workspace --all-features --all-targets -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --locked --workspace --all-features --no-deps --lib
	bash integration/services/lint.sh
