#!/usr/bin/env bash
# Prints the path of redis-server, installing it if need be, for tests that run servers of their own.
set -euo pipefail
# shellcheck source=integration/services/install.sh
. "$(dirname "$0")/install.sh"
provide 'redis-server>=7' redis-server redis-cli
command -v redis-server
