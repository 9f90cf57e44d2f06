#!/usr/bin/env bash
# Stands in for rustdoc. Set for all of cargo, the variable would rebuild every dependency.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@" -Z unstable-options --output-format json \
  --document-private-items --document-hidden-items --cap-lints allow
