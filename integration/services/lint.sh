#!/usr/bin/env bash
# Checks the scripts, the Dockerfile and the Compose file, installing the checkers if they are missing.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=integration/services/install.sh
. integration/services/install.sh

provide shellcheck shellcheck
shellcheck --external-sources .ci/run .ci/layers integration/*.sh integration/*/*.sh

provide_python python-lint integration/services/lint-requirements.txt
scripts=(integration/*/*.py examples/sidecar/python/*.py)
ruff check --no-cache --select ANN,B,E,F,I,UP --ignore ANN401 --line-length 120 "${scripts[@]}"
ruff format --no-cache --check --line-length 120 "${scripts[@]}"
mypy --strict --ignore-missing-imports --cache-dir /dev/null "${scripts[@]}"

provide nodejs node npx
npx --yes dockerfile-utils@0.16.3 lint Dockerfile

provide docker-compose docker-compose
docker-compose --profile monitoring --profile sidecar config --quiet
