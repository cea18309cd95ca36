#!/bin/bash
# Four runs in one job with two GPUs. Each run gets a GPU to itself, and the others wait their turn.
#SBATCH --job-name=seeds
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00

# xargs starts them all, and fails the job if one of them fails.
printf '%s\n' 1 2 3 4 | xargs -P 0 -I {} gpurun --name 'seed {}' python train.py --seed {}
