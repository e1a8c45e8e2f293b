#!/bin/sh
# Runs a training script on several machines:  sbatch recipes/slurm.sh train_CoM.sh --output_dir runs/com
# Five minutes before the time limit the run saves and stops. Submit it again to resume.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=16
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
set -eu
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export NNODES="$SLURM_JOB_NUM_NODES" MASTER_ADDR MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
# Since Slurm 22.05, srun doesn't inherit --cpus-per-task.
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"; fi
# The workers get all of --signal's lead time to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-300}"
srun sh -c 'NODE_RANK=$SLURM_NODEID exec sh "$@"' sh "$@"
