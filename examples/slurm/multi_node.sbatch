#!/usr/bin/env bash
# Trains input.json with one process for each GPU, and queues itself again until the run is finished.
#SBATCH --job-name=dptrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm sends SIGUSR1 to what srun has started, three minutes before the limit. Without this variable, Slurm
# 22.05 would not pass --cpus-per-task on to srun.
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# With --wait, Slurm kills a process that cannot end by itself five minutes after the others have ended.
srun --wait=300 dptrain train input.json
status=$?

# 75: stopped, with all work saved. Any other failure needs a person, and a cancelled job must stay cancelled.
if ((status == 75)) && [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
