#!/bin/bash
# An array of small jobs that share GPUs. A shard admits a job to a card but sets no memory aside,
# so each task waits until 10 GiB is available there. --limit tells the framework to keep to that.
#SBATCH --job-name=folds
#SBATCH --array=0-3
#SBATCH --gres=shard:1
#SBATCH --time=1:00:00

exec gpurun --min-free 10G --limit python evaluate.py --fold "$SLURM_ARRAY_TASK_ID"
