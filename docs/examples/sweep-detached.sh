#!/bin/sh
# Queues a sweep that survives your logout and keeps to four GPUs, and then follows it.
set -e
for lr in 1e-2 1e-3 1e-4; do
    gpurun --detach --min-free 10G --quota 4 --name lr python train.py --lr "$lr"
done
gpurun --follow lr
