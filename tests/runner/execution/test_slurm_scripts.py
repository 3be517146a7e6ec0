"""The job scripts, with mocks of `fastar`, `srun` and `scontrol`."""

import os
import signal
import subprocess

import pytest

from fastar.cli.examples import EXAMPLES_DIRECTORY

MOCKS = {
    # Without EXIT_STATUS, it runs until USR1, and then takes some time to save.
    "fastar": """
        [ "$EXIT_STATUS" ] && exit "$EXIT_STATUS"
        trap 'sleep 0.2; exit 75' USR1
        echo started
        for _ in $(seq 600); do sleep 0.1; done
    """,
    "srun": 'shift 2; exec "$@"',
    "scontrol": 'if [ "$1" = show ]; then echo "$JOB_RECORD"; else echo "$@"; fi',
}
JOB_IDS = {"node.sh": "41", "mpi.sh": "41", "array.sh": "40_1"}
SLURM_VARIABLES = {
    "SLURM_JOB_ID": "41",
    "SLURM_ARRAY_JOB_ID": "40",
    "SLURM_ARRAY_TASK_ID": "1",
    "SLURM_CPUS_PER_TASK": "1",
}
TIME = "2025-01-01T12:00:00"
PREEMPTED = f"JobState=RUNNING Reason=None\n PreemptEligibleTime={TIME} PreemptTime={TIME}"


@pytest.fixture
def start_job(tmp_path):
    for name, body in MOCKS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def start_job(script, **variables):
        path = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"}
        arguments = ["2", "spec.toml"] if script == "array.sh" else ["spec.toml"]
        command = ["bash", EXAMPLES_DIRECTORY / "slurm" / script, *arguments]
        environment = path | SLURM_VARIABLES | variables
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    return start_job


@pytest.mark.parametrize("script", JOB_IDS)
@pytest.mark.parametrize(
    ("status", "job_record", "is_requeued"),
    [
        (75, PREEMPTED, True),
        (143, PREEMPTED, True),
        (0, PREEMPTED, False),
        (75, PREEMPTED.replace("RUNNING", "COMPLETING"), False),
        (75, PREEMPTED.replace(f"PreemptTime={TIME}", "PreemptTime=None"), False),
        (2, "JobState=RUNNING Reason=None", False),
    ],
    ids=["preempted", "killed at startup", "finished", "cancelled", "time limit", "refused"],
)
def test_only_a_preempted_job_is_requeued(start_job, script, status, job_record, is_requeued):
    job = start_job(script, EXIT_STATUS=str(status), JOB_RECORD=job_record)
    output, _ = job.communicate(timeout=60)
    assert job.returncode == status
    assert output == (f"requeue {JOB_IDS[script]}\n" if is_requeued else "")


@pytest.mark.parametrize("script", ["node.sh", "array.sh"])
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_batch_shell_forwards_a_signal_and_waits_for_the_checkpoint(start_job, script, number):
    job = start_job(script, JOB_RECORD=PREEMPTED)
    assert job.stdout.readline() == "started\n"
    job.send_signal(number)
    output, _ = job.communicate(timeout=60)
    assert (job.returncode, output) == (75, f"requeue {JOB_IDS[script]}\n")
