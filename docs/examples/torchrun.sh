#!/bin/sh
# Trains on as many GPUs as are idle, up to four: torchrun.sh train.py
# --standalone takes a free port. Without it every run takes port 29500, and the second on a machine fails.
# shellcheck disable=SC2016 # The inner shell expands the count, after gpurun has set it.
exec gpurun --gpus 1..4 sh -c 'exec torchrun --standalone --nproc-per-node "$GPURUN_COUNT" "$@"' sh "$@"
