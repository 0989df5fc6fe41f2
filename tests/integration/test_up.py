"""`gradwire up`, its tokens, and the machines that join by them."""

import shutil
import signal
import socket
import stat
import subprocess
from contextlib import closing
from types import SimpleNamespace

import grpc
import pytest
from certificates import NODE, OPERATOR, read_files
from channels import call, connect
from cluster import ROOT, Cluster
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from jobs import wait_until, weights_digest
from netlab import Lab, why_unavailable
from programs import needs_plain_build
from shells import SCRIPT, Shell

ADMIT = "/gradwire.v1.Coordinator/Admit"
Code = grpc.StatusCode


def start_up(shell, *options):
    process = shell.start("up", "--json", *options)
    return SimpleNamespace(shell=shell, process=process, **process.ready())


@pytest.fixture
def up(machine):
    return start_up(machine("head"), "--listen=127.0.0.1:0")


@pytest.fixture
def guest(machine):
    return machine("guest")


@pytest.fixture
def stranger(up):
    """A channel that has no certificate."""
    ca = (up.shell.state / "cluster/pki/ca.crt").read_bytes()
    with connect(up.address, {"ca.crt": ca}) as channel:
        yield channel


@pytest.fixture
def lab():
    if reason := why_unavailable():
        pytest.skip(reason)
    with closing(Lab(3, 1000)) as made:
        yield made


@pytest.fixture(scope="module")
def local_digest(tmp_path_factory):
    with closing(Shell(tmp_path_factory.mktemp("local") / "home")) as shell:
        return shell.gradwire("run", "--json", "--", *SCRIPT).result["digest"]


def with_part(token, index, text):
    """The parts are: gw1, the id, the secret, the pin and the address."""
    head, address = token.split("@")
    parts = [*head.split("."), address]
    parts[index] = text
    return ".".join(parts[:4]) + "@" + parts[4]


def bearer(token):
    return [("authorization", "Bearer " + ".".join(token.split(".")[1:3]))]


def assert_refused(guest, token, words, code=2):
    outcome = guest.gradwire("run", "--join", token, "--", "touch", "ran")
    assert (outcome.code, words in outcome.stderr) == (code, True), outcome.stderr
    assert "waiting" not in outcome.stderr
    assert token.split(".")[2] not in outcome.stderr
    assert not [*guest.home.glob("ran"), *guest.state.glob("*/tls.crt")]


def await_workers(head, count):
    def has_them():
        return [job["workers"] for job in head.ask("jobs")["jobs"]] == [count]

    wait_until(has_them, 120)


@needs_plain_build
def test_three_hosts_survive_the_loss_of_one_that_joins_again(lab, machine, tmp_path, local_digest):
    head, *guests = (machine(f"host-{host}", lab.on(host)) for host in range(3))
    up = start_up(head)
    assert up.address == f"{lab.address(0)}:7070"
    (tmp_path / "slow").touch()
    runs = [each.start("run", "--join", up.token, "--", *SCRIPT) for each in guests]
    await_workers(head, 2)
    servers = [node["address"] for node in head.ask("nodes")["nodes"] if node["role"] == "server"]
    assert sorted(each.split(":")[0] for each in servers) == [*map(lab.address, range(3))]
    assert f"{lab.address(0)}:7071" in servers

    guests[1].signal_all(signal.SIGKILL)
    await_workers(head, 1)
    runs[1] = guests[1].start("run", "--join", up.token, "--", *SCRIPT)
    await_workers(head, 2)
    (tmp_path / "slow").unlink()
    assert head.ask("watch", "paced")["digest"] == local_digest
    for run, guest in zip(runs, guests, strict=True):
        assert run.finish().code == 0
        assert f"digest {local_digest}" in run.stdout
        assert guest.processes() == {}
    assert "worker_lost" in [event["kind"] for event in head.ask("status", "paced")["events"]]
    head.ask("fetch", "paced", "out")
    assert weights_digest(head.home / "out/final") == local_digest


def hide_behind(lab, hidden, router):
    """Nobody else has a route to the hidden host's only address."""
    for host, command in [
        (hidden, "ip address flush dev eth0"),
        (hidden, "ip address add 192.168.7.2/24 dev eth0"),
        (hidden, "ip route add default via 192.168.7.1"),
        (router, "ip address add 192.168.7.1/24 dev eth0"),
        (router, "echo 1 > /proc/sys/net/ipv4/ip_forward"),
    ]:
        subprocess.run([*lab.on(host), "sh", "-c", command], check=True)
    rule = ["iptables", "-t", "nat", "-A", "POSTROUTING", "-s", "192.168.7.2", "-j", "MASQUERADE"]
    if subprocess.run([*lab.on(router), *rule], check=False).returncode != 0:
        pytest.skip("iptables cannot translate addresses here")


@needs_plain_build
def test_a_machine_joins_from_behind_nat(lab, machine, local_digest):
    hide_behind(lab, hidden=2, router=1)
    head = machine("head", lab.on(0))
    up = start_up(head)
    outcome = machine("hidden", lab.on(2)).gradwire("run", "--join", up.token, "--", *SCRIPT)
    assert outcome.code == 0
    status = head.ask("status", "paced")
    assert (status["digest"], status["servers"]) == (local_digest, 1)
    assert f"admitted {lab.address(1)} " in (head.state / "cluster/cluster.log").read_text()


def test_a_server_and_a_worker_join_and_the_owner_needs_no_flags(up, guest, job):
    (guest.home / "token").write_bytes(b"\xef\xbb\xbf" + up.token.encode() + b"\r\n")
    guest.start("server", "--json", "--join=token").ready()
    worker = "worker", "--json", "--device=cpu", "--threads=1"
    guest.start(*worker, GRADWIRE_JOIN=up.token).ready()
    result = up.shell.ask("submit", job.file, "--wait")
    assert (result["servers"], result["digest"]) == (2, job.train().result["digest"])


def test_the_secret_is_in_no_process_list_and_on_no_disk(up, guest):
    secret = up.token.split(".")[2]
    run = guest.start("run", "--join", up.token, "--", "sh", "-c", "env; echo begun; sleep 1000")
    other = guest.start("run", "--", "sh", "-c", "env; echo begun", GRADWIRE_JOIN=up.token)
    for each in (run, other):
        each.await_words("^begun$")
        assert "GRADWIRE_TLS=" in each.stdout
    assert secret not in str(guest.processes())
    for file in [*up.shell.state.rglob("*"), *guest.home.rglob("*")]:
        assert not file.is_file() or secret.encode() not in file.read_bytes(), file
    (key,) = guest.state.glob("joined-*/tls.key")
    for private in (key, key.parent, up.shell.state / "cluster/pki"):
        assert stat.S_IMODE(private.stat().st_mode) & 0o077 == 0


@pytest.mark.parametrize(("part", "text"), [(1, "0" * 8), (2, "0" * 32)], ids=["id", "secret"])
def test_a_wrong_token_is_refused(up, guest, part, text):
    assert_refused(guest, with_part(up.token, part, text), "the token is wrong")


def test_a_token_expires(up, guest):
    made = up.shell.ask("token", "create", "--ttl=1s")
    wait_until(lambda: [each["id"] for each in up.shell.ask("token", "list")["tokens"]] == [up.id])
    assert_refused(guest, made["token"], f"the token {made['id']} has expired")


def test_a_revoked_token_is_refused_and_others_stay_valid(up, guest):
    other = up.shell.ask("token", "create")
    assert up.shell.ask("token", "revoke", up.id) == {"revoked": up.id}
    assert up.shell.gradwire("token", "revoke", "../ca.crt").code == 2
    assert up.shell.gradwire("token", "list").stdout.split()[:2] == [other["id"], "expires"]
    assert_refused(guest, up.token, f"the token {up.id} was revoked")
    assert_refused(guest, with_part(up.token, 2, "0" * 32), "the token is wrong")
    assert guest.gradwire("run", "--join", other["token"], "--", "true").code == 0


def test_another_cluster_s_coordinator_is_not_told_the_secret(up, machine, guest):
    other = start_up(machine("other"), "--listen=127.0.0.1:0")
    assert_refused(guest, with_part(up.token, 4, other.address), "belongs to another cluster")
    assert "refused" not in (other.shell.state / "cluster/cluster.log").read_text()
    with Cluster() as plain:
        assert_refused(guest, with_part(up.token, 4, plain.address), "does not speak TLS")


def test_showing_the_pinned_ca_does_not_make_a_coordinator_trusted(up, machine, guest):
    """The impostor's log would have a refusal if it had been sent a token."""
    other = machine("other")
    other.ask("certs", "pki")
    with (other.home / "pki/node/tls.crt").open("ab") as chain:
        chain.write((up.shell.state / "cluster/pki/ca.crt").read_bytes())
    flags = "--listen=127.0.0.1:0", "--state=jobs", "--tls=pki/node", "--authority=pki", "--json"
    impostor = other.start("coordinator", *flags)
    token = with_part(up.token, 4, impostor.ready()["address"])
    outcome = guest.gradwire("server", "--join", token, "--connect-timeout=0s")
    assert outcome.code == 3
    assert "refused" not in impostor.stderr
    assert not list(guest.state.glob("*/tls.crt"))


def test_a_taken_port_is_named(guest):
    with socket.create_server(("127.0.0.1", 0)) as held:
        address = f"127.0.0.1:{held.getsockname()[1]}"
        outcome = guest.gradwire("up", "--listen", address)
    assert outcome.code == 2
    assert f"{address}: the port is already in use" in outcome.stderr
    assert not guest.state.exists()


def test_a_token_and_a_joined_node_outlast_a_restart_of_the_cluster(up, guest):
    guest.start("server", "--json", "--name=early", "--join", up.token).ready()
    up.process.process.send_signal(signal.SIGINT)
    assert up.process.finish().code == 0
    assert up.shell.processes() == {}
    late = guest.start("server", "--json", "--name=late", "--join", up.token)
    late.await_words("waiting for the coordinator")
    start_up(up.shell, "--listen", up.address)
    wait_until(lambda: {"early", "late"} < {n["name"] for n in up.shell.ask("nodes")["nodes"]})


def test_stored_records_still_open(guest):
    shutil.copytree(ROOT / "tests/fixtures/join-1", guest.state)
    record = guest.state / "cluster.json"
    record.write_text(record.read_text().replace("STATE", str(guest.state)))
    assert guest.ask("token", "list") == {"tokens": [{"id": "0123abcd", "expires": 32503680000}]}


def test_guesses_are_limited_even_if_they_are_sent_at_once(up, stranger, guest):
    wrong = bearer(with_part(up.token, 2, "0" * 32))
    guesses = [stranger.unary_unary(ADMIT).future(b"", 30, wrong) for _ in range(100)]
    codes = [guess.code() for guess in guesses]
    assert set(codes) == {Code.INVALID_ARGUMENT, Code.RESOURCE_EXHAUSTED}
    assert 10 <= codes.count(Code.INVALID_ARGUMENT) <= 11
    wait_until(lambda: "too many wrong tokens" in call(stranger, ADMIT, b"", wrong)[1])
    assert_refused(guest, up.token, "too many wrong tokens", code=1)
    wait_until(lambda: "request is malformed" in call(stranger, ADMIT, b"", bearer(up.token))[1])


@pytest.mark.parametrize("header", [None, "Bearer ", "Bearer ../ca.crt.0", "Bearer " + "a" * 4000])
def test_a_caller_without_a_token_is_refused_before_it_has_sent_a_request(stranger, header):
    def never():
        wait_until(lambda: ended)
        yield from ()

    ended = False
    headers = [("authorization", header)] if header else []
    refusal = stranger.stream_unary(ADMIT).future(never(), 5, headers).exception()
    ended = True
    assert "the token is wrong" in refusal.details()


def test_a_caller_without_a_certificate_is_denied_every_other_method(up, stranger, methods):
    answers = {each: call(stranger, each, headers=bearer(up.token))[0] for each in methods}
    del answers[ADMIT]
    for method, code in answers.items():
        is_served = ".Aggregator/" not in method
        assert code == (Code.PERMISSION_DENIED if is_served else Code.UNIMPLEMENTED), method
    (server,) = up.shell.ask("nodes")["nodes"]
    ca = (up.shell.state / "cluster/pki/ca.crt").read_bytes()
    with connect(server["address"], {"ca.crt": ca}) as channel:
        assert call(channel, ADMIT)[0] == Code.UNAVAILABLE


def test_a_token_grants_only_the_role_of_a_node(up, stranger, stubs, guest):
    key = ec.generate_private_key(ec.SECP256R1())
    asked = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    asked = asked.add_extension(x509.SubjectAlternativeName([x509.DNSName(OPERATOR)]), True)
    asked = asked.add_extension(x509.BasicConstraints(True, None), True)
    pem = asked.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    request = stubs.AdmitRequest(certificate_request=pem)
    answer = stubs.CoordinatorStub(stranger).Admit(request, 30, bearer(up.token))
    certificate = x509.load_pem_x509_certificate(answer.certificate.encode())
    extension = certificate.extensions.get_extension_for_class
    assert list(extension(x509.SubjectAlternativeName).value) == [x509.DNSName(NODE)]
    assert not extension(x509.BasicConstraints).value.ca
    assert certificate.public_key() == key.public_key()

    assert guest.gradwire("run", "--join", up.token, "--", "true").code == 0
    (joined,) = guest.state.glob("joined-*")
    with connect(up.address, read_files(joined)) as channel:
        code, words = call(channel, "/gradwire.v1.Coordinator/SubmitJob")
    assert (code, "wrong role" in words) == (Code.PERMISSION_DENIED, True)
