"""Other users of the machine: what they can reach, and what they can read."""

import contextlib
import json
import os
import platform
import re
import shutil
import socket
import stat
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from cluster import PROGRAM, ROOT, read_json
from installed import attempt, environment
from jobs import Job, tree, wait_until
from programs import LIBRARY, needs_plain_build

OWNER, OTHER, THIRD, NOBODY, IMAGE_USER = 20001, 20002, 20003, 65534, 65532
HEALTH = "/grpc.health.v1.Health/Check"


def becoming(user):
    return ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]


class Machine:
    """A directory in which everybody may write, with a copy of the program that all can run."""

    def __init__(self, directory):
        self.directory = directory
        self.program = shutil.copy(PROGRAM, directory)
        self.job = Job(directory)
        self.state = directory / "state"
        self.log = directory / "log"
        self.processes = []
        self.address = "127.0.0.1:0"
        self.within = []  # what comes before every command

    def command(self, user, arguments, env, inside):
        ours = {"GRADWIRE_COORDINATOR": self.address, "XDG_CACHE_HOME": self.caches(user)}
        # Other users cannot write a sanitizer's reports where they usually go.
        ours |= {f"{name}SAN_OPTIONS": "" for name in ("A", "UB", "T")}
        words = [*self.within, *becoming(user), *inside, self.program, *arguments, "--json"]
        return list(map(str, words)), ours | (env or {})

    def caches(self, user):
        return self.directory / f"caches-{user}"

    def run(self, user, *arguments, env=None, inside=()):
        words, env = self.command(user, arguments, env, inside)
        return attempt(*words, env=env, cwd=self.directory)

    def spawn(self, words, env=None):
        with self.log.open("a") as log:
            process = subprocess.Popen(
                words,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=environment(env),
                cwd=self.directory,
            )
        self.processes.append(process)
        return process

    def start(self, user, *arguments, env=None, inside=()):
        return self.spawn(*self.command(user, arguments, env, inside))

    def start_coordinator(self, *options, user=OWNER, **how):
        places = ["--listen", self.address, "--state", self.state]
        self.coordinator = self.start(user, "coordinator", *places, *options, **how)
        self.address = read_json(self.coordinator)["address"]

    def stop_coordinator(self):
        self.coordinator.terminate()
        self.coordinator.wait(30)

    def start_nodes(self, *options, **how):
        """Returns the addresses of a server and of a worker."""
        roles = [["server"], ["worker", "--device=cpu", "--threads=1"]]
        return [read_json(self.start(OWNER, *role, *options, **how))["address"] for role in roles]

    def finish_job(self, user=OWNER, *options, **how):
        done = self.run(user, "submit", self.job.file, "--wait", *options, **how)
        assert done.code == 0, done.stderr

    def script(self, user, *arguments):
        pytest.importorskip("grpc", reason="grpcio is not installed")
        return [sys.executable, str(ROOT / "tests/support/other_user.py"), str(user), *arguments]

    def call(self, user, address, *methods):
        """The code and the message with which each method answers a stock client."""
        done = attempt(*self.script(user, "call", address, *methods))
        assert done.code == 0, done.stderr
        return json.loads(done.stdout)

    def start_mock(self, user, address, manner="listens"):
        process = self.spawn(self.script(user, "serve", address, manner))
        return process, read_json(process)["port"]

    def readable(self, user, *paths):
        """The files there that the user can open, even knowing their names."""
        files = [one for path in paths for one in [path, *path.rglob("*")] if one.is_file()]
        assert files
        tests = 'for file; do ! test -r "$file" || echo "$file"; done'
        return attempt(*becoming(user), "sh", "-c", tests, "sh", *files).stdout.splitlines()

    def mount(self, commands):
        self.within = ["unshare", "--mount", "sh", "-c", f'{commands} && exec "$@"', "sh"]
        if attempt(*self.within, "true").code != 0:
            pytest.skip("this machine does not allow a mount namespace")

    def set_accounts(self, users, groups):
        """Gives the processes a user database of their own, or changes it."""
        (self.directory / "passwd").write_text(
            "".join(f"{name}:x:{user}:{user}::/:/bin/sh\n" for name, user in users.items())
        )
        (self.directory / "group").write_text("".join(f"{line}\n" for line in groups))
        mounts = (f"mount --bind {self.directory}/{n} /etc/{n}" for n in ("passwd", "group"))
        self.mount(" && ".join(mounts))


@pytest.fixture
def machine():
    if not shutil.which("setpriv") or attempt(*becoming(OWNER), "true").code != 0:
        pytest.skip("acting as other users takes root and setpriv")
    earlier_mask = os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="gradwire-") as directory:
        os.chmod(directory, 0o1777)
        made = Machine(Path(directory))
        yield made
        for process in made.processes:
            process.kill()
            process.communicate()
        log = made.log.read_text() if made.log.exists() else ""
    os.umask(earlier_mask)
    print(log)
    assert not re.search("Sanitizer|runtime error", log)


def give(path, user, mode):
    os.chown(path, user, user)
    path.chmod(mode)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def every_method():
    methods = []
    for file in sorted((ROOT / "proto").rglob("*.proto")):
        text = file.read_text()
        package = re.search(r"^package (\S+);", text, re.MULTILINE)[1]
        for name, body in re.findall(r"^service (\w+) \{(.*?)^\}", text, re.MULTILINE | re.DOTALL):
            methods += [f"/{package}.{name}/{rpc}" for rpc in re.findall(r"rpc (\w+)", body)]
    assert HEALTH in methods
    return methods


def assert_private(machine, address):
    assert machine.call(OWNER, address, HEALTH)[HEALTH][0] == "OK"
    for code, message in machine.call(OTHER, address, *every_method()).values():
        assert code == "PERMISSION_DENIED"
        assert f"private to user {OWNER}" in message
        assert f"--allow {OTHER}" in message


def ports_of(pids):
    """On which the processes listen."""
    held = set()
    for file in [file for pid in pids for file in Path(f"/proc/{pid}/fd").iterdir()]:
        with contextlib.suppress(FileNotFoundError):
            held.add(os.readlink(file))
    tables = [table.read_text() for table in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]


def needs_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 on loopback")


def test_another_user_can_neither_use_nor_join_a_cluster(machine):
    machine.start_coordinator()
    nodes = machine.start_nodes()
    machine.finish_job()
    for address in [machine.address, *nodes]:
        assert_private(machine, address)
    commands = [["jobs"], ["status", "tiny"], ["logs", "tiny"], ["cancel", "tiny"]]
    commands += [["delete", "tiny"], ["fetch", "tiny", "taken"], ["submit", machine.job.file]]
    commands += [["server"], ["worker", "--device=cpu"], ["receive", "files", "taken"]]
    for command in commands:
        wary = machine.run(OTHER, *command)
        assert wary.code == 3, command
        assert f"belongs to another user ({OWNER})" in wary.stderr
        assert "waiting" not in wary.stderr
        for option in (f"--allow={OWNER}", "--insecure"):
            eager = machine.run(OTHER, *command, option)
            assert eager.code == 2, (command, eager.stderr)
            assert f"does not admit user {OTHER}" in eager.stderr
    assert not (machine.directory / "taken").exists()
    assert machine.run(OWNER, "status", "tiny").result["state"] == "succeeded"
    assert machine.run(0, "status", "tiny", f"--allow={OWNER}").result["state"] == "succeeded"


def test_train_is_private_whatever_is_set_for_other_clusters(machine):
    env = {"GRADWIRE_INSECURE": 1, "GRADWIRE_ALLOW": OTHER}
    train = machine.start(OWNER, *machine.job.arguments({"train.steps": 10**6}), env=env)
    metrics = machine.job.output / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.stat().st_size, 60)
    ports = ports_of(Path(f"/proc/{train.pid}/task/{train.pid}/children").read_text().split())
    assert len(ports) == 3
    for port in ports:
        assert_private(machine, f"127.0.0.1:{port}")


def test_a_source_of_files_is_private(machine):
    machine.start_coordinator()
    (machine.directory / "files").mkdir()
    source = machine.start(OWNER, "distribute", "files", "files", "--receivers=1")
    (port,) = wait_until(lambda: ports_of([source.pid]))
    assert_private(machine, f"127.0.0.1:{port}")


@pytest.mark.parametrize("host", ["[::1]", "127.0.0.5", "localhost"])
def test_every_loopback_address_is_private(machine, host):
    if host == "[::1]":
        needs_ipv6()
    machine.address = f"{host}:0"
    machine.start_coordinator()
    assert_private(machine, machine.address)
    assert machine.run(OWNER, "jobs").code == 0
    if host != "127.0.0.5":
        machine.address = f"localhost:{machine.address.rpartition(':')[2]}"
        assert machine.run(OWNER, "jobs").code == 0


def test_insecure_and_tls_let_other_users_in(machine):
    machine.start_coordinator("--insecure")
    assert machine.run(OTHER, "jobs", "--insecure").code == 0
    machine.stop_coordinator()
    assert machine.run(0, "certs", "pki").code == 0
    for role, user in (("node", OWNER), ("operator", OTHER)):
        for file in (machine.directory / "pki" / role).iterdir():
            give(file, user, 0o600)
    machine.start_coordinator("--tls=pki/node")
    assert machine.run(OTHER, "jobs", "--tls=pki/operator").code == 0
    assert "it speaks TLS" in machine.run(OTHER, "jobs").stderr


def test_the_operators_of_the_images_user_need_no_setting(machine):
    machine.start_coordinator(user=IMAGE_USER, env={"GRADWIRE_ALLOW": f"7,{OTHER}"})
    assert machine.run(OTHER, "jobs").code == 0
    assert f"does not admit user {THIRD}" in machine.run(THIRD, "jobs").stderr


def test_a_group_admits_whoever_is_in_it_now_to_the_packages_services(machine):
    unit = (ROOT / "deploy/debian/gradwire-coordinator.service").read_text()
    env = dict(re.findall(r"^Environment=(\w+)=(.*)", unit, re.MULTILINE))
    users = {"gradwire": OWNER, "other": OTHER, "third": THIRD}
    machine.set_accounts(users, ["gradwire-operators:x:900:other"])
    machine.start_coordinator(env=env)
    machine.start_nodes(env=env)
    machine.finish_job(OTHER)
    assert machine.run(OTHER, "fetch", "tiny", "fetched").code == 0
    one_rank = ["--job=bench", "--rank=0", "--world=1", "--size=1MiB"]
    assert machine.run(OTHER, "bench", "reduce", *one_rank).code == 0
    refused = machine.run(THIRD, "jobs")
    assert (refused.code, "gradwire-operators" in refused.stderr) == (2, True)
    machine.set_accounts(users, ["gradwire-operators:x:900:third"])
    assert [machine.run(user, "jobs").code for user in (OTHER, THIRD)] == [2, 0]
    machine.set_accounts(users, [f"gradwire-operators:x:{OTHER}:"])
    machine.stop_coordinator()
    machine.start_coordinator("--allow=third,@gradwire-operators")
    assert [machine.run(user, "jobs").code for user in (OTHER, THIRD, NOBODY)] == [0, 0, 2]


@needs_plain_build
def test_the_library_takes_the_allowed_users_from_the_environment(machine):
    machine.start_coordinator(f"--allow={OTHER}")
    machine.start_nodes(f"--allow={OTHER}")
    program = f"""if True:
        import ctypes, os, gradwire, numpy
        ctypes.CDLL(os.environ["GRADWIRE_LIBRARY"])
        os.setuid({OTHER})
        gradwire.Exchange("shared", {{"w": 4}}, rank=0, world=1).close()
    """
    env = {"GRADWIRE_COORDINATOR": machine.address, "PYTHONPATH": ROOT / "python"}
    env["GRADWIRE_LIBRARY"] = shutil.copy(LIBRARY, machine.directory)
    refused = attempt(sys.executable, "-c", program, env=env)
    assert f"belongs to another user ({OWNER})" in refused.stderr
    admitted = attempt(sys.executable, "-c", program, env=env | {"GRADWIRE_ALLOW": OWNER})
    assert admitted.code == 0, admitted.stderr


@pytest.mark.parametrize(
    ("users", "words"),
    [
        ("no-such-user-here", "could not find the user 'no-such-user-here'"),
        ("@no-such-group-here", "could not find the group 'no-such-group-here'"),
        ("1,,2", "a name is empty"),
        ("4294967295", "too large for an id"),
        ("x" * 300, "is too long"),
        (",".join(["1"] * 33), "at most 32 users"),
    ],
    ids=range(6),
)
def test_a_wrong_list_of_users_is_refused(users, words):
    jobs = [PROGRAM, "jobs", "--coordinator=127.0.0.1:1"]
    for source, done in {
        "--allow": attempt(*jobs, f"--allow={users}"),
        "GRADWIRE_ALLOW": attempt(*jobs, env={"GRADWIRE_ALLOW": users}),
    }.items():
        assert done.code == 2
        assert f"{source}: " in done.stderr
        assert words in done.stderr


def test_nothing_is_sent_to_another_user_who_takes_the_coordinators_port(machine):
    machine.start_coordinator()
    machine.start_nodes()
    machine.stop_coordinator()
    mock, _ = machine.start_mock(OTHER, machine.address)
    wait_until(lambda: machine.log.read_text().count(f"belongs to another user ({OTHER})") == 2)
    for user in (OWNER, 0):
        refused = machine.run(user, "submit", machine.job.file)
        assert (refused.code, "belongs to another user" in refused.stderr) == (3, True)
    machine.run(OWNER, "jobs", f"--allow={OTHER}")
    mock.kill()
    assert mock.stdout.read().splitlines() == ["a message"]
    mock.wait()
    machine.start_coordinator()
    machine.finish_job()


def test_another_users_answer_is_not_believed(machine):
    _, port = machine.start_mock(OTHER, "127.0.0.1:0", "at-once")
    machine.address = f"127.0.0.1:{port}"
    assert machine.run(OTHER, "jobs").code == 0
    assert [machine.run(OWNER, "jobs").code for _ in range(10)] == [3] * 10


def test_localhost_does_not_lead_to_another_user_on_its_other_address(machine):
    needs_ipv6()
    machine.start_coordinator()
    port = machine.address.rpartition(":")[2]
    mock, _ = machine.start_mock(OTHER, f"[::1]:{port}")
    machine.address = f"localhost:{port}"
    assert machine.run(OWNER, "submit", machine.job.file).code == 0
    mock.kill()
    assert mock.stdout.read() == ""


def test_users_without_an_id_in_a_user_namespace_are_not_taken_for_its_own(machine):
    inside = ["unshare", f"--map-user={NOBODY}", f"--map-group={NOBODY}"]
    if attempt(*becoming(OWNER), *inside, "true").code != 0:
        pytest.skip("this machine does not allow a user namespace")
    machine.start_coordinator(inside=inside)
    code, message = machine.call(OTHER, machine.address, HEALTH)[HEALTH]
    assert (code, "no id in this process's user namespace" in message) == (
        "PERMISSION_DENIED",
        True,
    )
    machine.stop_coordinator()
    machine.start_coordinator(inside=["unshare", "--map-root-user"])
    codes = [machine.call(user, machine.address, HEALTH)[HEALTH][0] for user in (OWNER, OTHER)]
    assert codes == ["OK", "PERMISSION_DENIED"]


def test_the_real_nobody_has_a_cluster_like_any_user(machine):
    if Path("/proc/self/uid_map").read_text().split()[2] != str(2**32 - 1):
        pytest.skip("the tests run in a user namespace")
    machine.start_coordinator(user=NOBODY)
    assert machine.run(NOBODY, "jobs").code == 0


def without_netlink():
    """What to put before a command, for it to be refused netlink as in some sandboxes."""
    number = {"x86_64": 41, "aarch64": 198}.get(platform.machine())
    if not number:
        pytest.skip("the number of the system call `socket` is not known for this processor")
    load, jump_if_equal, answer, fail, allow = 0x20, 0x15, 0x06, 0x50000 | 97, 0x7FFF0000
    steps = [(load, 0, 0, 0), (jump_if_equal, 0, 3, number), (load, 0, 0, 16)]
    steps += [(jump_if_equal, 0, 1, socket.AF_NETLINK), (answer, 0, 0, fail), (answer, 0, 0, allow)]
    program = f"""if True:
        import ctypes, os, struct, sys
        steps = ctypes.create_string_buffer({b"".join(struct.pack("HBBI", *s) for s in steps)!r})
        whole = struct.pack("HP", {len(steps)}, ctypes.addressof(steps))
        assert ctypes.CDLL(None).prctl(22, 2, whole) == 0  # PR_SET_SECCOMP, with a filter
        os.execvp(sys.argv[1], sys.argv[1:])
    """
    return [sys.executable, "-c", program]


def test_a_sandbox_without_netlink_is_private_too(machine):
    machine.within = without_netlink()
    machine.start_coordinator()
    machine.start_nodes()
    machine.finish_job()
    assert_private(machine, machine.address)
    assert f"belongs to another user ({OWNER})" in machine.run(OTHER, "jobs").stderr


def test_a_system_that_names_no_owner_lets_nobody_in(machine):
    machine.mount("mount -t tmpfs none /proc/$$/net")
    machine.within = [*without_netlink(), *machine.within]
    machine.start_coordinator()
    code, message = machine.call(OWNER, machine.address, HEALTH)[HEALTH]
    assert (code, "--insecure" in message) == ("PERMISSION_DENIED", True)
    refused = machine.run(OWNER, "jobs")
    assert (refused.code, "neither over netlink nor in /proc" in refused.stderr) == (3, True)


def test_the_state_and_the_cache_are_private_also_if_they_were_not(machine):
    machine.start_coordinator()
    machine.start_nodes()
    machine.finish_job()
    kept = [machine.state, machine.caches(OWNER)]
    assert [len(list(place.rglob("text.txt"))) for place in kept] == [1, 1]
    assert machine.readable(OTHER, *kept) == []
    digest = machine.run(OWNER, "status", "tiny").result["digest"]
    for process in reversed(machine.processes):
        process.terminate()
        process.wait(30)
    subprocess.run(["chmod", "-R", "go+rX", *kept], check=True)
    assert machine.readable(OTHER, *kept)
    machine.start_coordinator()
    machine.start_nodes()
    assert machine.readable(OTHER, *kept) == []
    assert mode_of(machine.state) == 0o700
    assert machine.run(OWNER, "status", "tiny").result["digest"] == digest
    machine.finish_job(OWNER, "--set=name=second")


@pytest.mark.parametrize(
    ("owner", "group", "mode"),
    [(OWNER, OWNER, 0o755), (0, OWNER, 0o2775)],
    ids=["a directory with other things", "a volume with an fsGroup"],
)
def test_a_directory_that_is_not_only_ours_keeps_its_mode(machine, owner, group, mode):
    machine.state.mkdir()
    (machine.state / "notes").write_text("the user's own")
    os.chown(machine.state, owner, group)
    machine.state.chmod(mode)
    machine.start_coordinator()
    read_json(machine.start(OWNER, "server"))
    read_json(machine.start(OWNER, "worker", "--device=cpu", f"--cache={machine.state}"))
    machine.finish_job()
    assert mode_of(machine.state) == mode
    assert machine.readable(OTHER, machine.state) == [str(machine.state / "notes")]


def test_a_cache_in_var_tmp_that_another_user_made_is_refused(machine):
    (machine.directory / "tmp" / f"gradwire-{OWNER}").mkdir(parents=True)
    give(machine.directory / "tmp" / f"gradwire-{OWNER}", OTHER, 0o777)
    machine.start_coordinator()
    machine.mount(f"mount --bind {machine.directory}/tmp /var/tmp")
    machine.start_nodes(env={"XDG_CACHE_HOME": "", "HOME": "/nonexistent"})
    machine.run(OWNER, "submit", machine.job.file)
    wait_until(lambda: f"belongs to another user ({OTHER})" in machine.log.read_text())
    assert not list((machine.directory / "tmp").rglob("text.txt"))


def make_source(machine, hidden):
    """A directory of the owner's, in which others cannot read by way of `hidden`, if anything."""
    top = machine.directory / "top"
    for name in ("above/files/inner/a", "above/files/b", "elsewhere/c"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(name)
    (top / "above/files/link").symlink_to(top / "elsewhere/c")
    if hidden:
        give(top / hidden, OWNER, 0o700)
    return top / "above/files"


@pytest.mark.parametrize(
    "hidden", ["", "above", "above/files", "above/files/inner", "above/files/b", "elsewhere"]
)
def test_what_is_received_is_no_more_readable_than_its_source(machine, hidden):
    source = make_source(machine, hidden)
    new, empty = machine.directory / "new", machine.directory / "empty"
    empty.mkdir()
    give(empty, OWNER, 0o755)
    machine.start_coordinator()
    machine.start(OWNER, "distribute", "files", source, "--receivers=2")
    for receiver in [machine.start(OWNER, "receive", "files", to) for to in (new, empty)]:
        assert receiver.wait(60) == 0
    assert tree(new) == tree(empty) == tree(source)
    assert len(machine.readable(OTHER, new, empty)) == (0 if hidden else 6)
    assert (mode_of(new), mode_of(empty)) == (0o700 if hidden else 0o755, 0o755)


def test_nothing_is_staged_in_a_directory_that_another_user_made(machine):
    staging = machine.directory / ".new.gradwire-partial"
    staging.mkdir()
    give(staging, OTHER, 0o777)
    machine.start_coordinator()
    machine.start(OWNER, "distribute", "files", make_source(machine, "above"), "--receivers=1")
    refused = machine.run(OWNER, "receive", "files", "new")
    assert (refused.code, f"belongs to another user ({OTHER})" in refused.stderr) == (2, True)
    assert not list(staging.iterdir())


def test_a_fetched_output_is_private(machine):
    machine.start_coordinator()
    machine.start_nodes()
    machine.finish_job()
    assert machine.run(OWNER, "fetch", "tiny", "fetched").code == 0
    assert machine.readable(OTHER, machine.directory / "fetched") == []


def test_what_train_writes_is_no_more_readable_than_its_model_and_its_data(machine):
    def train(settings=None):
        done = machine.run(OWNER, *machine.job.arguments(settings))
        assert done.code == 0, done.stderr
        return machine.readable(OTHER, machine.job.output)

    assert str(machine.directory / "output-1/final/model.safetensors") in train()
    give(machine.job.data, OWNER, 0o600)
    assert train() == []
    machine.job.data.chmod(0o644)
    base = machine.directory / "output-1/final"
    machine.job.file.write_text(
        f"name: tuned\nmodel: {{from: {base}}}\ndata: {{path: text.txt}}\n"
        "train: {steps: 2, batch: 4}\n"
    )
    assert train()
    (base / "model.safetensors").chmod(0o600)
    assert train() == []
