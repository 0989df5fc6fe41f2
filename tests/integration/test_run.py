"""`gradwire run` with a private cluster, and a script that is started without one."""

import os
import re
import signal
import sys
from contextlib import closing

import pytest
from cluster import BUILD, ROOT
from jobs import wait_until, weights_digest
from programs import needs_plain_build
from shells import SCRIPT, Shell

pytestmark = needs_plain_build

# Leaves a process in its own group, and one in a session of its own.
SPAWNING = "sleep 1001 & setsid sleep 1002 & "


@pytest.fixture
def shell(machine):
    return machine()


@pytest.fixture
def slow(tmp_path):
    (tmp_path / "slow").touch()
    return tmp_path / "slow"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The script under plain `python`, with no coordinator."""
    with closing(Shell(tmp_path_factory.mktemp("alone") / "home")) as shell:
        outcome = shell.start_command(*SCRIPT).finish()
        assert outcome.code == 0, outcome.stderr
        yield shell, outcome


@pytest.fixture
def digest(alone):
    return re.search(r"^digest (\w{64})$", alone[1].stdout, re.MULTILINE)[1]


def pids_with(shell, word):
    """But for `run` itself, whose arguments include its command's."""
    return [pid for pid, words in shell.processes().items() if word in words and "run" not in words]


def test_a_script_without_a_coordinator_works_alone(alone, digest):
    shell, outcome = alone
    assert weights_digest(shell.home / "runs/paced_script/final") == digest
    assert not re.search("WARN|ERROR|could not", outcome.stderr)
    assert shell.processes() == {}


def test_three_workers_of_which_one_is_killed_give_the_digest_of_one(shell, slow, digest):
    run = shell.start("run", "--workers=3", "--output=out", "--json", "--", *SCRIPT)
    status = "status", "paced", "--coordinator", run.ready()["address"]
    run.await_words("^step 1$")
    wait_until(lambda: shell.ask(*status)["workers"] == 3, 120)
    os.kill(pids_with(shell, str(SCRIPT[1]))[0], signal.SIGKILL)
    run.await_words(r"starting worker-\d again: it was killed by signal 9")
    slow.unlink()
    outcome = run.finish()
    assert outcome.code == 0
    assert outcome.result["digest"] == weights_digest(shell.home / "out/final") == digest
    assert os.path.samefile(outcome.result["output"] + "/final", shell.home / "out/final")
    assert outcome.stderr.count("step 200\n") == outcome.stderr.count(f"digest {digest}\n") == 1
    assert shell.processes() == {}


def test_it_saves_when_it_is_stopped_and_goes_on_when_run_again(shell, slow, digest):
    """First plain `python`, while a scheduler signals every process. Then Ctrl-C, where the script
    is below a shell that dies of SIGTERM."""
    script = shell.start_command(SCRIPT[0], "-u", SCRIPT[1])
    script.await_words("^step 3$")
    shell.signal_all(signal.SIGTERM)
    last = int(script.finish().stdout.split()[-1])
    command = "run", "--", "sh", "-c", '"$@"; true', "sh", *SCRIPT
    run = shell.start(*command)
    assert int(run.await_words(r"^step (\d+)$")[1]) == last + 1
    run.process.send_signal(signal.SIGINT)
    outcome = run.finish()
    assert outcome.code == 1
    saved = int(re.search(r"after step (\d+); step \1 is saved", outcome.stderr)[1])
    assert shell.processes() == {}
    slow.unlink()
    outcome = shell.gradwire(*command)
    assert outcome.code == 0
    assert outcome.stdout.startswith(f"step {saved + 1}\n")
    assert weights_digest(shell.home / "runs/paced_script/final") == digest


def test_a_mistake_in_the_loop_shows_its_traceback_once(shell):
    outcome = shell.gradwire("run", "--", *SCRIPT, "--fail-at=5")
    assert outcome.code == 1
    assert outcome.stderr.count("Traceback") == outcome.stderr.count("raise KeyError") == 1
    assert outcome.stderr.count("starting worker-1 again") <= 2
    assert shell.processes() == {}


@pytest.mark.parametrize("ending", ["1 / 0", "exit(-1)"])
def test_a_mistake_before_the_job_is_not_tried_again(shell, ending):
    program = f"import sys; print('begun', file=sys.stderr); {ending}"
    outcome = shell.gradwire("run", "--workers=3", "--", sys.executable, "-c", program)
    assert outcome.code == 1
    assert outcome.stderr.count("begun\n") == 1
    assert outcome.stderr.count("Traceback") == ("/" in ending)
    assert "the command has failed on worker-" in outcome.stderr
    assert "again" not in outcome.stderr


def test_a_command_that_always_crashes_is_given_up(shell):
    outcome = shell.gradwire("run", "--", "sh", "-c", "echo >> starts; kill -KILL $$")
    assert outcome.code == 1
    assert "lost worker-1 10 times" in outcome.stderr
    assert len((shell.home / "starts").read_text()) == 10


def test_a_line_of_all_copies_is_shown_as_often_as_one_prints_it(shell):
    outcome = shell.gradwire("run", "--workers=3", "--", "sh", "-c", "echo a; echo a; echo $$")
    lines = outcome.stdout.split()
    assert (lines.count("a"), len(lines)) == (2, 5)
    assert outcome.code == 2
    assert "ended without starting a job" in outcome.stderr


@pytest.mark.parametrize(
    ("visible", "flags", "expected"),
    [(None, [], ["0", "1"]), ("GPU-b,5", [], ["5", "GPU-b"]), (None, ["--workers=3"], [*"001"])],
)
def test_each_worker_gets_a_device(shell, visible, flags, expected):
    """The emulation has two."""
    emulation = BUILD / "tests/libemulated-cuda.so"
    if not emulation.exists():
        pytest.skip("the emulation was not built")
    shell.env.pop("CUDA_VISIBLE_DEVICES", None)
    shell.env |= {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    command = "run", *flags, "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES $$"
    outcome = shell.gradwire(*command, GRADWIRE_CUDA_MODULE=str(emulation))
    assert sorted(line.split()[0] for line in outcome.stdout.splitlines()) == expected


@pytest.mark.parametrize("ending", ["exit", "kill", "Ctrl-C", "Ctrl-C twice"])
def test_no_descendant_is_left(shell, ending):
    deaf = "trap '' TERM; " if ending == "Ctrl-C twice" else ""
    script = deaf + SPAWNING + "until [ -e end ]; do sleep 0.05; done"
    run = shell.start("run", "--workers=2", "--", "sh", "-c", script)
    wait_until(lambda: len(pids_with(shell, "1001") + pids_with(shell, "1002")) == 4)
    if ending == "exit":
        (shell.home / "end").touch()
    else:
        run.process.send_signal(signal.SIGKILL if ending == "kill" else signal.SIGINT)
    if deaf:
        run.await_words("Ctrl-C again")
        wait_until(lambda: run.process.send_signal(signal.SIGINT) or run.process.poll() is not None)
    run.finish()
    wait_until(lambda: not shell.processes(), 10 if ending == "kill" else 0)


@pytest.mark.parametrize("is_scheduler", [False, True])
def test_the_command_gets_just_one_sigterm(shell, is_scheduler):
    """A second would end an elastic script before it has saved."""
    script = "trap 'echo told; told=1' TERM; echo begun; until [ $told ]; do sleep 0.05; done"
    run = shell.start("run", "--", "sh", "-c", script + "; sleep 1")
    run.await_words("^begun$")
    if is_scheduler:
        shell.signal_all(signal.SIGTERM)
    else:
        run.process.terminate()
    assert run.finish().stdout == "begun\ntold\n"


def test_the_cluster_of_a_script_that_works_alone_ends_when_that_is_killed(shell):
    program = "import gradwire._standalone as s, time; print(s.coordinator()); time.sleep(600)"
    script = shell.start_command(sys.executable, "-uc", program)
    script.await_words(r"^127.0.0.1:\d+$")
    assert pids_with(shell, "coordinator")
    script.process.kill()
    wait_until(lambda: not shell.processes())


def test_it_takes_a_torchrun_command(shell):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting, "--nproc-per-node=2"]
    outcome = shell.gradwire("run", "--json", "--", *torchrun, ROOT / "examples/ddp.py")
    assert outcome.code == 0
    result = outcome.result
    assert (result["name"], result["state"], result["step"]) == ("ddp-example", "succeeded", 200)
    assert (shell.home / "runs/ddp/cluster.log").exists()
    assert shell.processes() == {}


def test_a_missing_command_is_named(shell):
    outcome = shell.gradwire("run", "--workers=2", "--", "pyhton", "train.py")
    assert outcome.code == 2
    assert "could not run pyhton: No such file or directory" in outcome.stderr
    assert shell.processes() == {}


def test_an_output_serves_one_run_at_a_time(shell):
    shell.start("run", "--json", "--", "sleep", "1000").ready()
    outcome = shell.gradwire("run", "--", "sleep", "1000")
    assert outcome.code == 2
    assert "runs/sleep" in outcome.stderr
    assert len(pids_with(shell, "coordinator")) == 1
