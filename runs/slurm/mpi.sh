#!/bin/bash
# Several nodes, with one rank on each: sbatch mpi.sh SPEC
#SBATCH --job-name=fastar
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Without B:, Slurm sends the signal to the ranks themselves. Some versions of srun do not
# inherit the CPUs of a task from sbatch. If a rank dies, the others would wait for it.
# If the cluster names no default for srun's --mpi, submit with SLURM_MPI_TYPE=pmix or pmi2.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 fastar run "$@" --mpi
status=$?

# Before 24.05, Slurm does not requeue a preempted job that exits within its GraceTime.
if ((status != 0)); then
    job=$SLURM_JOB_ID
    if [[ $(SLURM_TIME_FORMAT=standard scontrol show job "$job") == *JobState=RUNNING*PreemptTime=[0-9]* ]]; then
        scontrol requeue "$job"
    fi
fi
exit $status
