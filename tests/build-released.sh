#!/bin/sh
# Builds release 0.1.1 from its commit, and prints the binary's path for GPURUN_TEST_RELEASED.
set -eu
cd "$(dirname "$0")/.."
commit=9c6ae51582c890a33ff3036350c56aeaef894fdd
mkdir -p "${CARGO_TARGET_DIR:-target}/released/source"
folder=$(cd "${CARGO_TARGET_DIR:-target}/released" && pwd)

# A shallow clone may not reach back that far.
git cat-file -e "$commit" 2>/dev/null || git fetch --quiet --depth 1 origin "$commit"
git archive "$commit" | tar -x -C "$folder/source"
cargo build --quiet --locked --manifest-path "$folder/source/Cargo.toml" --target-dir "$folder"
echo "$folder/debug/gpurun"
