#!/bin/sh
# Queues a grid of runs, eight at a time, and keeps each run's output together.
parallel --jobs 8 gpurun --min-free 10G python train.py --lr '{1}' --seed '{2}' ::: 0.1 0.01 ::: 1 2 3
