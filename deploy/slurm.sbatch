#!/bin/bash
# The demo on two nodes. Submit it from the root of a clone: sbatch deploy/slurm.sbatch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
# All CPUs and memory of each node. By default a task gets one CPU.
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
# SIGTERM two minutes before the time limit, at which the demo saves and exits.
#SBATCH --signal=TERM@120

# For GPUs, ask for them with --gpus-per-node, and give --platform=cuda instead of the devices.
srun byway run --slurm --devices-per-worker=2 -- python examples/train_lm.py --checkpoint=demo "$@"
