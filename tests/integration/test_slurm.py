"""examples/slurm.sbatch on a real Slurm of one node, in a network namespace of its own."""

import os
import re
import shutil
import socket
from contextlib import closing
from tempfile import TemporaryDirectory

import pytest
from cluster import PROGRAM, ROOT
from jobs import wait_until, weights_digest
from netlab import Lab
from shells import SCRIPT

pytestmark = pytest.mark.skipif(
    os.environ.get("GRADWIRE_SLURM") != "1", reason="GRADWIRE_SLURM=1 runs it on Debian's Slurm"
)

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}({address})
AuthType=auth/munge
AuthInfo=socket={home}/munge,cred_expire=10
StateSaveLocation={home}/saved
SlurmdSpoolDir={spool}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
DefMemPerCPU=1000
SchedulerParameters=sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
NodeName={host} NodeAddr={address} CPUs=2 RealMemory=2000
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def slurm(shell, *command, **variables):
    outcome = shell.start_command(*command, **variables).finish()
    assert outcome.code == 0, outcome.stderr
    return outcome.stdout.strip()


@pytest.fixture
def shell(machine):
    assert shutil.which("slurmd"), "install slurmctld, slurmd, slurm-client and munge"
    with closing(Lab(1, 1000)) as lab, TemporaryDirectory() as spool:  # a short path, for sockets
        shell = machine("home", lab.on(0))
        home, host = shell.home, socket.gethostname().split(".")[0]
        text = CONFIGURATION.format(home=home, spool=spool, host=host, address=lab.address(0))
        (home / "slurm.conf").write_text(text)
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which nothing here uses
        shell.env["SLURM_CONF"] = str(home / "slurm.conf")
        shell.env["PATH"] = f"{PROGRAM.parent}:{shell.env['PATH']}"
        slurm(shell, "mungekey", "--keyfile=key")
        files = "--key-file=key", "--socket=munge", "--pid-file=munged.pid", "--seed-file=seed"
        shell.start_command("munged", "--foreground", "--force", *files)
        wait_until((home / "munge").exists)
        shell.start_command("slurmctld", "-D")
        shell.start_command("slurmd", "-D")
        wait_until(lambda: slurm(shell, "sinfo", "-hp", "low", "-o%t") == "idle")
        yield shell
        slurm(shell, "scancel", "--me")
        wait_until(lambda: not slurm(shell, "squeue", "-h"), 60)


@pytest.fixture
def digest(machine):
    return machine("local").gradwire("run", "--json", "--", *SCRIPT).result["digest"]


def submit(shell, *options, **variables):
    (shell.home.parent / "slow").touch()
    example = ROOT / "examples/slurm.sbatch"
    return slurm(shell, "sbatch", "--parsable", *options, example, *SCRIPT, **variables)


def preempt(shell):
    slurm(shell, "sbatch", "--partition=high", "--exclusive", "--output=/dev/null", "--wrap=true")


def steps_in(output):
    text = output.read_text() if output.exists() else ""
    return [*map(int, re.findall(r"^step (\d+)$", text, re.MULTILINE))]


def finish(shell):
    (shell.home.parent / "slow").unlink()
    wait_until(lambda: not slurm(shell, "squeue", "-h"), 300)


def test_no_step_is_lost_to_preemption_or_to_the_time_limit(shell, digest):
    job = submit(shell, "--output=out")
    output = shell.home / "out"
    wait_until(lambda: steps_in(output), 120)
    preempt(shell)
    wait_until(lambda: "resumes after step" in output.read_text(), 300)
    slurm(shell, "scontrol", "update", f"JobId={job}", "TimeLimit=3")
    wait_until(lambda: output.read_text().count("is saved") == 2, 120)
    slurm(shell, "scontrol", "update", f"JobId={job}", "TimeLimit=60")
    finish(shell)
    print(output.read_text())
    assert steps_in(output) == [*range(1, 201)]
    assert weights_digest(shell.home / "runs/paced_script/final") == digest
    facts = set(slurm(shell, "scontrol", "show", "job", job).split())
    assert {"JobState=COMPLETED", "Restarts=2", "ExitCode=0:0"} <= facts


def test_an_array_that_has_joined_a_cluster_is_preempted_whole(shell, digest):
    (shell.home / "token").write_text(shell.start("up", "--json").ready()["token"])
    submit(shell, "--array=1-2", "--output=out-%a", GRADWIRE_JOIN="token")
    wait_until(lambda: [job["workers"] for job in shell.ask("jobs")["jobs"]] == [2], 120)
    preempt(shell)
    wait_until(lambda: shell.ask("status", "paced")["workers"] == 0, 60)
    finish(shell)
    status = shell.ask("status", "paced")
    assert status["digest"] == digest
    assert not any(event["steps_lost"] for event in status["events"])
