#!/bin/bash
# One node: sbatch node.sh SPEC
#SBATCH --job-name=fastar
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=32
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Submit it with fastar's environment active. If time runs out, submit it again: it resumes.

# Slurm signals only this shell. Each signal also ends `wait`, hence the loop.
trap 'kill -s USR1 $!' USR1 TERM
fastar run "$@" &
while kill -0 $! 2>/dev/null; do wait $!; done
wait $!
status=$?

# Before 24.05, Slurm does not requeue a preempted job that exits within its GraceTime.
if ((status != 0)); then
    job=$SLURM_JOB_ID
    if [[ $(SLURM_TIME_FORMAT=standard scontrol show job "$job") == *JobState=RUNNING*PreemptTime=[0-9]* ]]; then
        scontrol requeue "$job"
    fi
fi
exit $status
