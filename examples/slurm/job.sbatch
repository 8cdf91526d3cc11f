#!/bin/bash
# Submit from this folder: sbatch job.sbatch. On GPUs, add --gpus-per-node and use one task for each GPU.
#SBATCH --job-name=digits
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:00:00
# Two minutes before the limit the job saves and is requeued, and its next start resumes.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun python train.py "runs/$SLURM_JOB_ID" "$@"
