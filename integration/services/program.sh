#!/usr/bin/env bash
# Prints the path of a program, installing it if need be, for tests that run servers of their own.
set -euo pipefail
# shellcheck source=integration/services/install.sh
. "$(dirname "$0")/install.sh"
case ${1:-} in
  redis-server) provide 'redis-server>=7' redis-server redis-cli ;;
  prometheus | promtool) provide_prometheus ;;
  *) fail "usage: $0 redis-server|prometheus|promtool" ;;
esac
command -v "$1"
