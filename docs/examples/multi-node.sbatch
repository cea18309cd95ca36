#!/bin/bash
# One task on each of two nodes. Each starts once all of its node's allocated GPUs are idle.
#SBATCH --job-name=distributed
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --time=4:00:00

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=29500

# srun comes first, so that gpurun runs on every node. If one node gives up, the whole step ends.
srun --kill-on-bad-exit gpurun --gpus all --timeout 5m python train.py
