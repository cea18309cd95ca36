#!/bin/bash
# For nodes whose GPUs SLURM does not manage, where there is no --gres to ask for.
# SLURM picks the node, and gpurun waits there for an idle GPU.
#SBATCH --job-name=train
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00

# The wait counts towards --time, so give up (status 124) while three hours are left.
exec gpurun --timeout 1h python train.py
