#!/bin/bash
# SLURM sends USR1 about five minutes before the time limit. train.py catches it, saves and exits.
#SBATCH --job-name=checkpoint
#SBATCH --gres=gpu:1
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300

# B: signals the batch shell alone. With exec, the shell, gpurun and python are one process.
exec gpurun python train.py --resume
