#!/bin/bash
# One shard for each job of an array: sbatch --array=0-15 array.sh 16 SPEC
#SBATCH --job-name=fastar
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The number of shards is an argument, not the array's size, so that a few shards can be
# submitted again by themselves. `fastar merge SPEC` joins them, or names those that are missing.
shards=${1:?give the number of shards, then the spec}
shift
index=${SLURM_ARRAY_TASK_ID:?submit it with --array}

# Slurm signals only this shell. Each signal also ends `wait`, hence the loop.
trap 'kill -s USR1 $!' USR1 TERM
fastar run "$@" --shard "$index/$shards" &
while kill -0 $! 2>/dev/null; do wait $!; done
wait $!
status=$?

# Before 24.05, Slurm does not requeue a preempted job that exits within its GraceTime.
if ((status != 0)); then
    job=${SLURM_ARRAY_JOB_ID}_$index
    if [[ $(SLURM_TIME_FORMAT=standard scontrol show job "$job") == *JobState=RUNNING*PreemptTime=[0-9]* ]]; then
        scontrol requeue "$job"
    fi
fi
exit $status
