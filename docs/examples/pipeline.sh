#!/bin/sh
# One claim for several steps: gpurun --min-free 20G --hold=between-steps ./pipeline.sh
set -e
python prepare.py
python train.py
# These divide the script's claim between them.
gpurun --min-free 10G python evaluate.py --split val &
validation=$!
gpurun --min-free 10G python evaluate.py --split test
wait "$validation"
