"""`watch` and completion in a real terminal, and what a coordinator's words can do to one."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cluster import PROGRAM
from jobs import add_worker, command, gradwire, on_a_terminal, result_of, wait_until

ESCAPES = "\033]0;title\007\033[2J\x9b31m\r\nforged"


class Terminal:
    """Bash in tmux, on a socket of its own."""

    def __init__(self, directory):
        self._tmux = ["tmux", "-u", "-f", os.devnull, "-S", directory / "tmux"]
        shell = ["env", "-u", "NO_COLOR", "-u", "LC_ALL", "-u", "LC_CTYPE", "LANG=C.UTF-8"]
        shell += [f"PATH={PROGRAM.parent}:{os.environ['PATH']}", "PS1=$ ", "HISTFILE="]
        # LeakSanitizer spins for ever if the terminal's hang-up reaches it as a process exits.
        shell += ["LSAN_OPTIONS=detect_leaks=0"]
        self.tmux("new", "-d", "-x", 100, "-y", 30, "-c", directory, *shell, "bash", "--norc")
        self.await_text(r"^\$")

    def tmux(self, *words):
        return subprocess.check_output([*self._tmux, *map(str, words)], encoding="utf8", timeout=30)

    def run(self, line):
        self.tmux("send-keys", line, "Enter")

    def fact(self, name):
        return self.tmux("display", "-p", f"#{{{name}}}").strip()

    def await_text(self, pattern):
        deadline = time.monotonic() + 60
        while not re.search(pattern, screen := self.tmux("capture-pane", "-p"), re.MULTILINE):
            assert time.monotonic() < deadline, f"no {pattern!r} in:\n{screen}"
            time.sleep(0.03)
        return screen


@pytest.fixture
def terminal(tmp_path_factory):
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")
    opened = Terminal(tmp_path_factory.mktemp("t"))
    yield opened
    opened.tmux("kill-server")


class Pretender:
    """A coordinator that says what the test tells it to."""

    def __init__(self, stubs):
        import grpc  # which the `stubs` fixture has found

        self.codes = grpc.StatusCode
        self.job = stubs.JobStatus(name="j", state=stubs.JOB_STATE_RUNNING, step=100, steps=200)
        self.nodes, self.lines = [], []
        self.line_type = stubs.LogLine
        methods = {
            "GetJob": (grpc.unary_unary_rpc_method_handler, self.get),
            "DeleteJob": (grpc.unary_unary_rpc_method_handler, self.delete),
            "ListJobs": (grpc.unary_stream_rpc_method_handler, lambda *_: iter([self.job])),
            "ListNodes": (grpc.unary_stream_rpc_method_handler, lambda *_: iter(self.nodes)),
            "ReadLog": (grpc.unary_stream_rpc_method_handler, self.read_log),
        }
        self.read_request = stubs.LogRequest.FromString
        handlers = {
            name: kind(method, response_serializer=lambda message: message.SerializeToString())
            for name, (kind, method) in methods.items()
        }
        service = grpc.method_handlers_generic_handler("gradwire.v1.Coordinator", handlers)
        self.server = grpc.server(ThreadPoolExecutor(2), [service])
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def get(self, _, context):
        return self.job or context.abort(self.codes.INVALID_ARGUMENT, "there is no such job")

    def delete(self, request, context):
        self.get(request, context)
        self.job = None
        context.abort(self.codes.UNAVAILABLE, "the answer is lost")

    def read_log(self, request, _):
        return (line for line in list(self.lines) if line.time > self.read_request(request).after)

    def log(self, losses):
        """All at once, for a reader on another thread."""
        first = len(self.lines) + 1
        self.lines += [
            self.line_type(time=first + index, step=step, loss=loss)
            for index, (step, loss) in enumerate(losses.items())
        ]


@pytest.fixture
def pretender(stubs):
    started = Pretender(stubs)
    yield started
    started.server.stop(0).wait()


def plot_of(screen):
    """For each of the curve's rows, its label and its marks."""
    return re.findall(r"^(.{6}) [┤│+|](.*)$", screen, re.MULTILINE)


def test_watch_follows_a_job_through_new_sizes_and_a_restart_to_its_end(job, cluster, terminal):
    cluster.add("server")
    result_of(job.submit(cluster, settings={"train.steps": 10**7, "train.log_every": 1}))
    terminal.run(f"gradwire watch tiny --coordinator {cluster.address}; echo exit $?")
    terminal.await_text(r"tiny +queued(.|\n)*waiting for idle workers")
    worker = add_worker(cluster, "--name", "ada")
    whole = r"\Atiny +running(.|\n)*─ Loss(.|\n)*[⠁-⣿](.|\n)*^ada +worker +working(.|\n)*plan="
    terminal.await_text(whole)
    for columns, rows in [(60, 20), (200, 60), (20, 12), (80, 24)]:
        terminal.tmux("resize-window", "-x", columns, "-y", rows)
        terminal.await_text(rf"\Atiny .*\n(.*\n){{{rows - 2}}}q leaves.*\n\Z")
        terminal.await_text(rf"^── Loss ─{{{columns - 9}}}$")
    for columns, rows in [(1, 1), (9, 11), (100, 30)]:
        terminal.tmux("resize-window", "-x", columns, "-y", rows)
    cluster.coordinator.kill()
    terminal.await_text("the coordinator does not answer")
    cluster.start_coordinator()
    terminal.await_text("restarted")
    assert "does not answer" not in terminal.await_text(whole)
    assert command(cluster, "cancel", "tiny").code == 0
    terminal.await_text(r"^tiny +cancelled(.|\n)*─ Loss(.|\n)*was cancelled(.|\n)*^exit 1$")
    assert (terminal.fact("alternate_on"), worker.poll()) == ("0", None)


def test_every_way_out_of_watch_restores_the_terminal(pretender, terminal):
    shell = terminal.fact("pane_pid")
    watch = f"gradwire watch j --coordinator {pretender.address}"
    for way in ["q", "C-c", "C-\\", signal.SIGTERM]:
        compare = '[ "$(stty -g)" = "$before" ]'
        terminal.run(f"before=$(stty -g); clear; {watch}; echo $? $({compare} && echo same)")
        terminal.await_text("step 100/200 +50%")
        assert (terminal.fact("alternate_on"), terminal.fact("cursor_flag")) == ("1", "0")
        if way == signal.SIGTERM:
            os.kill(int(Path(f"/proc/{shell}/task/{shell}/children").read_text()), way)
        else:
            terminal.tmux("send-keys", way)
        terminal.await_text("^0 same$")
        assert (terminal.fact("alternate_on"), terminal.fact("cursor_flag")) == ("0", "1")
    terminal.run(watch)
    terminal.await_text("step 100/200")
    terminal.tmux("send-keys", "C-z")
    terminal.await_text("Stopped")
    assert (terminal.fact("alternate_on"), terminal.fact("cursor_flag")) == ("0", "1")
    terminal.run("fg")
    terminal.await_text("step 100/200")


def test_the_curve_has_the_log_s_losses_and_forgets_those_that_were_undone(pretender, terminal):
    pretender.job.step = pretender.job.steps = 6000
    pretender.log({step: 4 - step / 3000 for step in range(1, 6001)})
    terminal.run(f"LANG=C NO_COLOR=1 gradwire watch j --coordinator {pretender.address}")
    screen = terminal.await_text(r"step 1 +6000$")
    assert screen.isascii()
    assert "\033" not in terminal.tmux("capture-pane", "-p", "-e")
    labels, marks = zip(*plot_of(screen), strict=True)
    assert [float(labels[0]), float(labels[-1])] == pytest.approx([4, 2], abs=0.02)
    for row, line in enumerate(marks):  # a straight line, from corner to corner
        middle = (len(line) - len(line.strip()) / 2) / len(marks[-1])
        assert middle == pytest.approx((row + 0.5) / len(marks), abs=0.03)

    pretender.log({3001: 3.5, 3002: float("nan"), 3010: 3.0, 4000: 3.0})
    labels = [label for label, _ in plot_of(terminal.await_text(r"step 1 +4000$"))]
    assert float(labels[-1]) == pytest.approx(3, abs=0.02)
    pretender.job.metrics.MergeFrom(type(pretender.job.metrics)(step=4321, loss=3))
    terminal.await_text(r"step 1 +4321$")


def test_no_text_of_a_coordinator_drives_the_terminal(pretender, stubs):
    job = pretender.job
    job.name = job.waiting_for = job.hint = job.slowest_worker = job.output = ESCAPES
    job.digest = job.fault.message = ESCAPES
    for texts in (job.notices, job.devices, job.slow_workers):
        texts.append(ESCAPES)
    job.events.add(cause=ESCAPES)
    job.submitted_time = job.metrics.loss = job.metrics.compute_seconds = float("inf")
    job.metrics.bytes_raw = 1
    texts = dict.fromkeys(("name", "address", "device"), ESCAPES)
    pretender.nodes = [stubs.NodeStatus(**texts, jobs=[ESCAPES], role=99, silent_seconds=1e300)]
    pretender.lines = [stubs.LogLine(time=1e300, level=99, text=ESCAPES)]
    for words in (["jobs"], ["nodes"], ["status", "j"], ["logs", "j"], ["watch", "j"]):
        if words[0] == "watch":
            job.state = stubs.JOB_STATE_SUCCEEDED
        shown = on_a_terminal(*words, "--coordinator", pretender.address).decode()
        assert "?]0;title" in shown
        assert not re.search("\033]|\007|\x9b|\nforged", shown)
        assert "\033" not in str(command(pretender, *words, "--json").lines)
    assert completions(f"status --coordinator {pretender.address} ") == []


def test_a_delete_whose_answer_was_lost_succeeds(pretender):
    assert command(pretender, "delete", "j").code == 0
    assert pretender.job is None


def completions(line):
    outcome = gradwire("completion", "bash", f"--line=gradwire {line}")
    assert outcome.code == 0
    return outcome.stdout.split()


def test_completion_has_every_command_and_option_of_the_help():
    commands = re.findall(r"^  (\w+(?: \w+)?)  ", gradwire("--help").stdout, re.MULTILINE)
    assert completions("") == list(dict.fromkeys(name.split()[0] for name in commands))
    assert completions("run -- python ") == [":paths"]
    assert completions("bench r") == ["reduce"]
    for name in commands:
        options = re.findall(r"^  (--\S+)", gradwire(*name.split(), "--help").stdout, re.MULTILINE)
        assert completions(f"{name} -") == options


def test_tab_completes_commands_names_keys_and_paths(job, cluster, terminal):
    cluster.add("server", "--name", "adder")
    result_of(job.submit(cluster))
    there = f"--coordinator {cluster.address}"
    terminal.run("source <(gradwire completion bash); clear")
    terminal.await_text(r"\A\$$")
    for typed, completed in [
        ("pau", "pause X"),
        ("logs --fo", "logs --follow X"),
        (f"status {there} t", f"status {there} tiny X"),
        (f"nodes {there} --job=t", f"nodes {there} --job=tiny X"),
        (f"drain {there} ", f"drain {there} adder X"),
        ("status --coordinator nowhere t", "status --coordinator nowhere tX"),
        ("submit --set train.prec", "submit --set train.precision=X"),
        ("submit --set exchange.codec=t", "submit --set exchange.codec=topk X"),
        (f"train {shlex.quote(str(job.file)[:-3])}", f"train {job.file} X"),
    ]:
        terminal.tmux("send-keys", "C-u", "C-l", f"gradwire {typed}", "Tab", "X")
        assert terminal.await_text("X$").replace("\n", "").endswith(f"gradwire {completed}")
        terminal.tmux("send-keys", "C-u")
        wait_until(lambda: terminal.tmux("capture-pane", "-p").strip().endswith("$"))
