#!/usr/bin/env bash
# Runs cargo-mutants on the files in .cargo/mutants.toml, and lists the survivors.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=integration/services/install.sh
. integration/services/install.sh

PATH=$PATH:$home/programs/cargo-mutants/bin
command -v cargo-mutants >/dev/null ||
  CARGO_PROFILE_RELEASE_OPT_LEVEL=0 cargo install --locked --root "$home/programs/cargo-mutants" cargo-mutants

output=${CARGO_TARGET_DIR:-target}/mutants-found
mkdir -p "$output"
# Each job builds in its own copy of the tree.
unset CARGO_TARGET_DIR
# In KiB, since a mutant can allocate without end.
ulimit -v 6000000

# mutate CRATE OPTION...: the exit codes 2 and 3 say that a mutant survived or hung.
mutate() {
  cargo mutants --package "onceward-$1" --output "$output/$1" --jobs 2 --timeout 10 --gitignore true "${@:2}" ||
    [[ $? == [23] ]]
}

# The comparison with a model, and the poller on a mock broker, are too slow to run for each mutant.
mutate core -- -- scheduler --skip model
mutate kafka -- -- --skip poller
mutate sql --features sqlite
echo 'Survivors:'
cat "$output"/*/mutants.out/missed.txt
