#!/bin/sh
# Builds the gpurun-cli wheel into target/wheels. Arguments go to `maturin build`.
# Zig links it against glibc 2.17, whatever this machine has, so that it runs on old clusters.
set -eu
cd "$(dirname "$0")/.."
target=${CARGO_TARGET_DIR:-target}
tools=$target/wheel-tools

[ -x "$tools/bin/pip" ] || python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check 'maturin>=1.16,<2' 'ziglang>=0.17,<0.18'

# Maturin looks for Zig through the first python3 on the path.
PATH=$(cd "$tools/bin" && pwd):$PATH
exec maturin build --release --zig --compatibility manylinux2014 --out "$target/wheels" "$@"
