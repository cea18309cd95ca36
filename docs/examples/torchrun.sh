#!/bin/sh
# Trains on as many GPUs as are idle, up to four: torchrun.sh train.py
# shellcheck disable=SC2016 # The inner shell expands the count, after gpurun has set it.
exec gpurun --gpus 1..4 sh -c 'exec torchrun --nproc-per-node "$GPURUN_COUNT" "$@"' sh "$@"
