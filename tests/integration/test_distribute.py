"""`distribute` and `receive` as real processes, with everything that can go wrong between them."""

import hashlib
import os
import random
import re
import shutil
import signal
import struct
import subprocess
from pathlib import Path

import pytest
from cluster import PROGRAM
from distribute import peak_memory_at_exit
from jobs import gradwire, in_mount_namespace, on_a_terminal, result_of, tree, wait_until

MIB = 2**20
SIZE = 24 * MIB


@pytest.fixture
def source(tmp_path):
    directory = tmp_path / "source"
    (directory / "inner/hollow").mkdir(parents=True)
    data = random.Random(1)
    (directory / "weights.bin").write_bytes(data.randbytes(SIZE - 70001))
    (directory / "inner/a b é.txt").write_bytes(data.randbytes(70000))
    (directory / "inner-run").write_bytes(b"#")
    (directory / "inner-run").chmod(0o755)
    (directory / ".empty").touch()
    return directory


def bytes_read(process):
    return int(Path(f"/proc/{process.pid}/io").read_text().split()[1])


class Transfer:
    def __init__(self, cluster, source):
        self.cluster, self.source = cluster, source

    def distribute(self, receivers, *options, directory=None):
        directory = directory or self.source
        return self.cluster.spawn("distribute", "m", directory, "--receivers", receivers, *options)

    def target(self, name):
        return self.source.parent / name

    def staging(self, name):
        return self.target(f".{name}.gradwire-partial")

    def receive(self, name, *options, **where):
        process = self.cluster.spawn("receive", "m", self.target(name), *options, **where)
        process.name = name
        return process

    def succeeded(self, process):
        code, result = result_of(process)
        assert code == 0, result
        if name := getattr(process, "name", None):
            assert tree(self.target(name)) == tree(self.source)
            assert not self.staging(name).exists()
        return result

    def failed(self, process, code):
        outcome = result_of(process)
        assert outcome[0] == code, outcome
        return outcome[1]["error"]

    def await_staged(self, name, size):
        """Until that much of the large file has been written, wherever in it."""
        path, wanted = (
            self.staging(name) / "weights.bin",
            (self.source / "weights.bin").read_bytes(),
        )

        def written():
            got = path.read_bytes() if path.exists() else b""
            ends = range(2**17, len(got), 2**17)
            return sum(got[end - 16 : end] == wanted[end - 16 : end] for end in ends) * 2**17

        wait_until(lambda: written() >= size)


@pytest.fixture
def transfer(cluster, source):
    return Transfer(cluster, source)


@pytest.mark.parametrize("first", ["distribute", "receive"])
def test_either_may_start_first_and_all_exit_when_all_have_it(transfer, cluster, first):
    sender = transfer.distribute(4) if first == "distribute" else None
    receivers = [transfer.receive(f"r{i}", "--linger", "10m") for i in range(4)]
    if not sender:
        cluster.await_log("waiting for a source", 4)
        sender = transfer.distribute(4)
    sent = transfer.succeeded(sender)
    received = [transfer.succeeded(receiver) for receiver in receivers]
    assert (sent["receivers"], sent["files"], sent["bytes"]) == (4, 4, SIZE)
    assert {result["id"] for result in received} == {sent["id"]}
    assert sum(result["bytes_sent"] for result in received) > SIZE  # they relayed


def test_the_id_is_the_one_that_the_protocol_defines(transfer, source):
    """Caches are named by it, so it must never change."""
    piece = 2**17
    names = [".empty", "inner/a b é.txt", "inner/hollow", "inner-run", "weights.bin"]
    sizes = [0, 70000, 0, 1, SIZE - 70001]
    digest = hashlib.sha256(struct.pack("<QQ", piece, len(names)))
    for name, size, kind in zip(names, sizes, [0, 0, 2, 1, 0], strict=True):
        digest.update(name.encode() + b"\0" + struct.pack("<QQ", size, kind))
    large = (source / names[4]).read_bytes()
    pieces = [(source / names[1]).read_bytes() + b"#"]
    for each in pieces + [large[at : at + piece] for at in range(0, len(large), piece)]:
        digest.update(hashlib.sha256(each).digest())
    transfer.distribute(1)
    assert transfer.succeeded(transfer.receive("r"))["id"] == digest.hexdigest()


def test_a_finished_receiver_is_a_source_for_a_late_one(transfer, cluster):
    sender = transfer.distribute(2)
    early = transfer.receive("early", "--linger", "10m")
    cluster.await_log("m is whole")
    sender.kill()
    transfer.succeeded(transfer.receive("late"))
    assert transfer.succeeded(early)["bytes_sent"] >= SIZE


def test_a_receiver_does_not_wait_long_for_the_others_and_counts_once(transfer):
    sender = transfer.distribute(2)
    transfer.succeeded(transfer.receive("a", "--linger", "0"))
    assert transfer.succeeded(transfer.receive("a", "--linger", "0"))["bytes_received"] == 0
    transfer.succeeded(transfer.receive("b"))
    assert transfer.succeeded(sender)["receivers"] == 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_relay_is_lost(transfer, proxy, number):
    gate, relayed = proxy(allowance=8 * MIB), proxy()
    relay = transfer.receive("relay", *relayed.options)
    others = [transfer.receive(f"r{i}", "--linger", "0") for i in range(3)]
    transfer.cluster.await_log("waiting for a source", 4)
    transfer.distribute(3, *gate.options)
    relayed.await_passed(MIB)
    relay.send_signal(number)
    gate.allow()
    for receiver in others:
        transfer.succeeded(receiver)
    assert not transfer.target("relay").exists()
    relay.kill()


def test_a_slow_relay_is_routed_around(transfer, proxy):
    slow = proxy(bytes_per_second=200_000)
    receivers = [transfer.receive("slow", *slow.options), transfer.receive("other")]
    transfer.cluster.await_log("waiting for a source", 2)
    transfer.distribute(2)
    for receiver in receivers:
        transfer.succeeded(receiver)
    assert slow.passed < SIZE / 8  # its part is a half


def test_two_sources_are_striped_and_one_may_die(transfer, proxy, source):
    twin = shutil.copytree(source, source.with_name("twin"))
    gates = [proxy(allowance=4 * MIB), proxy(allowance=4 * MIB)]
    doomed = transfer.distribute(2, *gates[0].options)
    survivor = transfer.distribute(2, *gates[1].options, directory=twin)
    receivers = [transfer.receive("a"), transfer.receive("b")]
    for gate in gates:
        gate.await_passed(4 * MIB)
    doomed.kill()
    for gate in gates:
        gate.allow()
    for process in [*receivers, survivor]:
        transfer.succeeded(process)


@pytest.mark.parametrize("culprit", ["source", "peer"])
def test_a_damaged_piece_is_fetched_again(transfer, proxy, cluster, culprit):
    faulty = proxy(damage_at=[MIB, 3 * MIB])
    options = {"source": [], "peer": [], culprit: faulty.options}
    receivers = [transfer.receive("a", *options["peer"]), transfer.receive("b")]
    cluster.await_log("waiting for a source", 2)
    sender = transfer.distribute(2, *options["source"])
    for process in [*receivers, sender]:
        transfer.succeeded(process)
    assert f"at {faulty.address} sent a damaged piece of weights.bin" in cluster.log.read_text()


@pytest.mark.parametrize("back", ["at once", "after the last piece"])
def test_the_coordinator_restarts(transfer, proxy, cluster, back):
    gate = proxy()
    sender = transfer.distribute(3, *gate.options)
    transfer.succeeded(transfer.receive("gone", "--linger", "0"))  # it must stay counted
    gate.allow(gate.passed + 8 * MIB)
    receivers = [transfer.receive("a"), transfer.receive("b")]
    for name in "ab":
        transfer.await_staged(name, MIB)
    cluster.coordinator.kill()
    cluster.coordinator.wait()
    if back != "at once":
        gate.allow()
        cluster.await_log("m is whole", 3)
    cluster.start_coordinator()
    gate.allow()
    for receiver in receivers:
        transfer.succeeded(receiver)
    assert transfer.succeeded(sender)["receivers"] == 3


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_receiver_that_is_started_again_fetches_only_what_it_lacks(transfer, proxy, number):
    gate = proxy(allowance=16 * MIB)
    sender = transfer.distribute(1, *gate.options)
    first = transfer.receive("r")
    transfer.await_staged("r", 14 * MIB)
    assert "another gradwire process is receiving" in transfer.failed(transfer.receive("r"), 2)
    first.send_signal(number)
    assert first.wait(30) == (1 if number == signal.SIGINT else -number)
    assert not transfer.target("r").exists()
    if number == signal.SIGINT:
        assert f"next attempt in {transfer.staging('r')}" in transfer.cluster.log.read_text()
    with (transfer.staging("r") / "weights.bin").open("r+b") as staged:
        staged.write(b"rot")
    gate.allow()
    assert transfer.succeeded(transfer.receive("r"))["bytes_received"] < 11 * MIB
    transfer.succeeded(sender)


def test_nothing_is_written_through_links_in_what_was_left_staged(transfer, tmp_path):
    outside, staging = tmp_path / "outside", transfer.staging("r")
    outside.mkdir()
    staging.mkdir()
    (outside / "file").write_text("precious")
    (outside / "run").write_text("precious")
    (staging / "inner").symlink_to(outside)
    (staging / "weights.bin").hardlink_to(outside / "file")
    (staging / "inner-run").symlink_to(outside / "run")
    (staging / "stale").write_text("of another artifact")
    before = tree(outside)
    transfer.distribute(1)
    transfer.succeeded(transfer.receive("r"))
    assert tree(outside) == before


def test_a_snapshot_of_links_arrives_as_files(transfer, source, tmp_path):
    snapshot = tmp_path / "models--a--b/snapshots/1234"
    snapshot.mkdir(parents=True)
    for path in source.iterdir():
        (snapshot / path.name).symlink_to(f"../../../source/{path.name}")
    transfer.distribute(1, directory=snapshot)
    transfer.succeeded(transfer.receive("r"))
    assert not any(path.is_symlink() for path in transfer.target("r").rglob("*"))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.symlink_to("nowhere"), "bad is a link that leads nowhere"),
        (lambda path: path.symlink_to("."), "bad is a link to a directory that it lies in"),
        (os.mkfifo, "bad is not a regular file"),
    ],
)
def test_a_source_that_cannot_be_sent_is_refused(transfer, source, spoil, words):
    spoil(source / "bad")
    assert words in transfer.failed(transfer.distribute(1), 2)


@pytest.mark.parametrize("hides_it", [False, True])
def test_a_source_that_changes_midway_fails_both_ends(transfer, proxy, source, hides_it):
    gate = proxy(allowance=2 * MIB)
    sender, receiver = transfer.distribute(1, *gate.options), transfer.receive("r")
    transfer.await_staged("r", MIB)
    path = source / "weights.bin"
    before = path.stat()
    with path.open("r+b") as file:
        file.write(bytes(before.st_size))
    if hides_it:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    gate.allow()
    for process in (sender, receiver):
        assert "weights.bin changed while it was being sent" in transfer.failed(process, 2)
    assert not transfer.target("r").exists()


def test_a_finished_receiver_stands_in_for_a_source_that_changes(transfer, proxy, source):
    gate = proxy(allowance=0)
    sender = transfer.distribute(2)
    early = transfer.receive("early", "--linger", "10m", *gate.options)
    transfer.cluster.await_log("m is whole")
    os.utime(source / "weights.bin", (0, 0))
    late = transfer.receive("late")
    assert "changed while it was being sent" in transfer.failed(sender, 2)
    gate.allow()
    transfer.succeeded(late)
    transfer.succeeded(early)


def test_a_source_that_is_started_again_may_wait_for_fewer(transfer):
    mistaken = transfer.distribute(9)
    receiver = transfer.receive("r", "--linger", "10m")
    transfer.cluster.await_log("m is whole")
    mistaken.kill()
    assert transfer.succeeded(transfer.distribute(1, "--wait", "10s"))["receivers"] == 1
    transfer.succeeded(receiver)


def test_a_source_takes_no_credit_for_a_transfer_of_other_content(transfer, proxy, tmp_path):
    """It is still hashing when that ends, or else it is refused."""
    (tmp_path / "other").mkdir()
    with (tmp_path / "other/zeros").open("wb") as zeros:
        zeros.truncate(512 * MIB)
    gate = proxy(allowance=SIZE - MIB)
    sender, receiver = transfer.distribute(1, *gate.options), transfer.receive("r")
    gate.await_passed(SIZE - MIB)
    other = transfer.distribute(1, "--wait", "0.3s", directory=tmp_path / "other")
    wait_until(lambda: bytes_read(other) > 32 * MIB)
    gate.allow()
    transfer.succeeded(sender)
    transfer.succeeded(receiver)
    words = result_of(other)[1].get("error", "")
    assert "0 of 1 receivers have m" in words or "other content" in words


def test_a_second_source_with_other_content_is_refused(transfer, source):
    other = shutil.copytree(source, source.with_name("other"))
    (other / "inner-run").write_bytes(b"!")
    sender = transfer.distribute(2)
    transfer.succeeded(transfer.receive("a", "--linger", "0"))
    refused = transfer.distribute(9, directory=other)
    assert "other content is being shared as m" in transfer.failed(refused, 2)
    transfer.succeeded(transfer.receive("b"))
    transfer.succeeded(sender)


@pytest.mark.parametrize("name", ["inner-run", "notes.txt"])
def test_a_target_that_holds_something_else_is_left_as_it_is(transfer, source, name):
    target = shutil.copytree(source, transfer.target("r"))
    (target / name).write_bytes(b"!")
    before = tree(target)
    transfer.distribute(1)
    words = transfer.failed(transfer.receive("r"), 2)
    assert "already holds something else" in words
    assert f"{name} differs" in words
    assert tree(target) == before


def test_an_empty_directory_is_a_target_and_a_source(transfer, source):
    shutil.rmtree(source)
    source.mkdir()
    transfer.target("r").mkdir()
    transfer.distribute(1)
    assert transfer.succeeded(transfer.receive("r"))["files"] == 0


@pytest.mark.parametrize("given", ["r/", "r/.", "link", "new/../r"])
def test_an_empty_target_by_any_name_keeps_its_access(transfer, source, tmp_path, given):
    transfer.target("r").mkdir(mode=0o700)
    transfer.target("link").symlink_to("r")
    transfer.distribute(1)
    transfer.succeeded(transfer.cluster.spawn("receive", "m", f"{tmp_path}/{given}"))
    assert tree(transfer.target("r")) == tree(source)
    assert transfer.target("r").stat().st_mode & 0o777 == 0o700
    assert transfer.target("link").is_symlink()


def test_the_current_directory_is_not_pulled_from_under_the_shell(cluster, tmp_path):
    options = ["--coordinator", cluster.address, "--wait", "0.1s"]
    outcome = gradwire("receive", "m", ".", *options, cwd=tmp_path)
    assert outcome.code == 2
    assert "is the current directory" in outcome.stderr


def test_a_target_that_is_not_utf_8_has_a_result(transfer):
    transfer.distribute(1)
    name = os.fsdecode(b"r\xff")
    assert transfer.succeeded(transfer.receive(name))["directory"].endswith("/r?")


def test_a_disk_that_fills_midway_is_named_and_the_transfer_resumes(transfer, source, tmp_path):
    """Small files have no space reserved, and each takes a whole page."""
    (source / "weights.bin").unlink()
    for index in range(600):
        (source / f"small-{index}").write_bytes(random.Random(index).randbytes(4100))
    disk, said = transfer.target("disk"), tmp_path / "said"
    disk.mkdir()
    first = f"{PROGRAM} receive m {disk}/r 2>{said}; test $? = 1 -a ! -e {disk}/r"
    host = in_mount_namespace(f"mount -t tmpfs -o size=4m none {disk}")
    script = f'{first} && mount -o remount,size=8m {disk} && "$@" && diff -r {source} {disk}/r >&2'
    transfer.distribute(1)
    result = transfer.succeeded(
        transfer.cluster.spawn("receive", "m", disk / "r", host=[*host, "sh", "-c", script, "sh"])
    )
    assert re.search(f"could not write {disk}/r/small-.*: No space left", said.read_text())
    assert f"next attempt in {disk}/.r.gradwire-partial" in said.read_text()
    assert result["bytes_received"] < result["bytes"]


def test_a_full_disk_and_a_mount_point_are_named(transfer):
    transfer.target("disk").mkdir()
    host = in_mount_namespace(f"mount -t tmpfs -o size=8m none {transfer.target('disk')}")
    transfer.distribute(1)
    assert "is a mount point" in transfer.failed(transfer.receive("disk", host=host), 2)
    words = transfer.failed(transfer.receive("disk/r", host=host), 1)
    assert "the disk is too full" in words
    assert "needs 24 MiB more, and 8 MiB is free" in words


def test_a_stalled_transfer_names_the_peer_the_file_and_the_bytes(transfer, proxy):
    gate = proxy(allowance=4 * MIB)
    transfer.distribute(1, *gate.options)
    words = transfer.failed(transfer.receive("r", "--timeout", "2s"), 1)
    assert "no progress for 2.0 s" in words
    assert f"of {SIZE} bytes here and weights.bin whole up to byte " in words
    assert f"waiting for the source at {gate.address}" in words


def test_a_source_that_dies_is_named(transfer, proxy):
    gate = proxy(allowance=4 * MIB)
    sender = transfer.distribute(1, *gate.options)
    receiver = transfer.receive("r", "--timeout", "1s")
    gate.await_passed(4 * MIB)
    sender.kill()
    gate.close()
    assert f"the source at {gate.address}" in transfer.failed(receiver, 1)


def test_each_gives_up_on_the_other_in_time(transfer):
    assert "nobody has offered m" in transfer.failed(transfer.receive("r", "--wait", "0.3s"), 1)
    assert "0 of 2 receivers" in transfer.failed(transfer.distribute(2, "--wait", "0.3s"), 1)


def test_a_terminal_gets_a_bar(transfer, cluster, source):
    transfer.distribute(1)
    shown = on_a_terminal("receive", "m", transfer.target("r"), "--coordinator", cluster.address)
    assert b"#] m  24 MiB of 24 MiB" in shown


def test_ten_thousand_small_files(transfer, source):
    data = random.Random(2)
    for index in range(10_000):
        path = source / f"{index % 97}/{index}"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data.randbytes(index % 3000))
    transfer.distribute(2)
    for receiver in [transfer.receive("a"), transfer.receive("b")]:
        assert transfer.succeeded(receiver)["files"] == 10_004


def test_a_file_past_4_gib_arrives_in_bounded_memory(transfer, source):
    if "ASAN_OPTIONS" in os.environ:
        pytest.skip("a sanitizer's own memory would hide the receiver's")
    if shutil.disk_usage(source).free < 6 * 2**30:
        pytest.skip("this needs 6 GiB of free disk")
    with (source / "huge").open("wb") as huge:
        for offset in [*range(0, 2**32, 2**27 + 1), 2**32 - 3, 2**32 + 5 * MIB]:
            huge.seek(offset)
            huge.write(str(offset).encode())
    transfer.distribute(1)
    try:
        peak = peak_memory_at_exit(transfer.receive("r"))
        subprocess.run(["diff", "-rq", source, transfer.target("r")], check=True)
        assert 8 * MIB < peak < 128 * MIB
    finally:
        shutil.rmtree(source.parent)
