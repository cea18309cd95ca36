#!/bin/sh
# Queues every run at once. Each starts when 10 GiB is available on some GPU.
printf '%s\n' 0.1 0.03 0.01 0.003 0.001 |
    xargs -P 0 -I {} gpurun --quiet --min-free 10G --name lr={} python train.py --lr {}
