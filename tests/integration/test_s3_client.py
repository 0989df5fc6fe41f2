"""common/s3 against SeaweedFS, with boto3 as the reference, and against a store that fails."""

import concurrent.futures
import contextlib
import email.utils
import hashlib
import os
import signal
import ssl
import time
import urllib.parse
import uuid

import certificates
import pytest
from faulty_store import error_body
from s3_driver import INVALID, UNREACHABLE, Driver, Mock, S3Error
from s3_server import WRITER, MinIO, environment_for

MIB = 2**20
ODD_KEYS = ["a b+c", "ü/日本語", "100%41", "q?x=1&y#z", "<&>'\"", "~*()!$,;:@[]"]


@pytest.fixture
def owned():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def prefix():
    return f"{uuid.uuid4().hex}/x y"


@pytest.fixture
def connect(owned, route, prefix):
    url = route.server.url(prefix)
    return lambda variables=None, **limits: owned(
        Driver(url, {**route.environment, **(variables or {})}, **limits)
    )


@pytest.fixture
def driver(connect):
    return connect()


@pytest.fixture
def boto(s3, prefix):
    """Calls boto3 for a key below the test's prefix."""
    return lambda method, key, **options: getattr(s3.client, method)(
        Bucket=s3.bucket, Key=f"{prefix}/{key}", **options
    )


@pytest.fixture
def mocked(owned):
    """Gives a driver, and the mock that stands for its store."""

    def make(answer, variables=None, tls=None):
        mock = owned(Mock(answer, tls))
        environment = {**environment_for(mock.url), **(variables or {})}
        return owned(Driver("s3://bucket/p", environment)), mock

    return make


@contextlib.contextmanager
def fails(status, pattern):
    with pytest.raises(S3Error, match=pattern) as caught:
        yield caught
    assert caught.value.status == status


def is_put(request):
    return request.method == "PUT"


def query_of(url):
    return dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(url).query))


def keys_of(listing):
    return [entry[0] for entry in listing.entries]


@pytest.mark.parametrize("key", ODD_KEYS)
def test_objects_are_what_boto3_sees(driver, boto, key):
    driver.put(key, "ours")
    assert boto("get_object", key)["Body"].read() == b"ours"
    assert driver.head(key).is_ours
    etag = boto("put_object", key, Body=b"theirs")["ETag"]
    got = driver.get(key, 6)
    assert (got.body, got.size, got.etag, got.is_ours) == ("theirs", 6, etag, False)
    driver.copy(key, "copy")
    assert driver.get_signed(driver.sign_get(key).url, 1, 3).body == "hei"
    assert [entry[:3] for entry in driver.list(key[0], True).entries] == [[key, 6, etag]]
    assert not driver.head("copy").is_ours
    driver.delete(key)
    driver.delete(key)
    assert not driver.head(key).exists
    assert driver.get(key, 6).body is None


def test_empty_objects_ranges_and_limits(driver):
    driver.put("empty", "")
    driver.put("five", "12345")
    assert driver.get("empty", 0).body == driver.get_range("empty", 0, 0).body == ""
    assert driver.get_range("five", 3, 2).body == "45"
    for offset, size in (3, 3), (9, 1):
        with fails(INVALID, "x y/five: the object is shorter"):
            driver.get_range("five", offset, size)
    with fails(INVALID, "larger than the limit of 4 B"):
        driver.get("five", 4)
    with fails(INVALID, "no such object"):
        driver.get_signed(driver.sign_get("none").url, 0, 1)
    with fails(INVALID, "longer than S3's limit"):
        driver.put("k" * 1000, "")


def test_another_version_is_neither_created_nor_deleted(driver, s3):
    if isinstance(s3, MinIO):
        pytest.skip("MinIO of January 2025 checks If-Match only on a PUT of an existing object")
    assert not driver.put_if("k", "0", '"other"').is_written
    first = driver.put_if("k", "1", "")
    driver.put("k", "2")
    driver.delete("k", first.etag)
    assert driver.get("k", 9).body == "2"


def test_conditions_hold_only_for_the_current_version(driver):
    first = driver.put_if("k", "1", "")
    assert first.etag == f'"{hashlib.md5(b"1").hexdigest()}"'
    assert not driver.put_if("k", "1", "").is_written
    second = driver.put_if("k", "2", first.etag)
    assert not driver.put_if("k", "3", first.etag).is_written
    assert driver.get("k", 9).body == "2"
    driver.delete("k", second.etag)
    assert not driver.head("k").exists


def test_one_of_several_writers_of_the_same_bytes_wins(connect):
    writers, etag = [connect() for _ in range(3)], ""
    for version in range(2):
        for writer in writers:
            writer.send("put_if", "lease", str(version), etag)
        (etag,) = [r.etag for r in (writer.receive() for writer in writers) if r.is_written]


def test_conditional_write_whose_answer_was_lost_is_written(driver, route, connect):
    driver.head("k")  # libcurl itself repeats a request on a connection that it has kept
    route.fail("lose_answer", is_put, times=1)
    first = driver.put_if("k", "1", "")
    assert first.is_written
    impatient = connect(attempts=1)
    route.fail("lose_answer", is_put, times=1)
    with fails(UNREACHABLE, "unreachable"):
        impatient.put_if("k", "2", first.etag)
    again = impatient.put_if("k", "2", first.etag)
    assert (again.is_written, again.etag) == (True, driver.head("k").etag)


def test_conditions_as_aws_and_older_stores_answer_them(driver, route):
    route.fail("error", is_put, times=1, status=404, code="NoSuchKey")
    assert not driver.put_if("k", "1", '"gone"').is_written
    route.fail("error", is_put, times=1, status=409, code="ConditionalRequestConflict")
    written = driver.put_if("k", "1", "")
    assert written.is_written
    route.fail("error", times=1, status=501, code="NotImplemented")
    driver.delete("k", written.etag)
    assert not driver.head("k").exists


def test_gateways_404_page_is_not_a_missing_object(connect, route):
    route.fail("answer", status=404, body=b"<html>no backend</html>")
    with fails(UNREACHABLE, "HTTP status 404"):
        connect(attempts=1).get("k", 9)


@pytest.mark.parametrize("size", [0, 17 * MIB + 1])
def test_files_go_up_are_copied_and_come_back(driver, boto, route, tmp_path, size):
    content = os.urandom(size)
    (tmp_path / "up").write_bytes(content)
    (tmp_path / "down").write_text("old")
    driver.get_file("missing", tmp_path / "down")
    assert (tmp_path / "down").read_text() == "old"
    driver.put_file("file", tmp_path / "up")
    driver.copy("file", "copy", 6 * MIB)
    assert boto("get_object", "copy")["Body"].read() == content
    assert driver.head("copy").is_ours
    route.fail("error", lambda r: r.method == "GET", times=1, status=412, code="PreconditionFailed")
    driver.get_file("copy", tmp_path / "down")
    assert (tmp_path / "down").read_bytes() == content
    assert (tmp_path / "down").stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(tmp_path)) == ["down", "up"]


def test_failed_upload_of_a_file_is_aborted(driver, route, tmp_path):
    (tmp_path / "up").write_bytes(bytes(9 * MIB))
    route.fail("error", lambda r: r.query.get("partNumber") == "2", status=403, code="AccessDenied")
    with fails(INVALID, "s3:PutObject"):
        driver.put_file("file", tmp_path / "up")
    assert driver.list_uploads("file").entries == []


def test_copy_of_more_than_5_gib_goes_in_parts(mocked):
    size = 5 * 2**30 + 1

    def answer(request):
        if request.method == "HEAD":
            return 200, "", {"Content-Length": size, "ETag": '"v"'}
        root = "CopyPartResult" if request.method == "PUT" else "CompleteMultipartUploadResult"
        root = "InitiateMultipartUploadResult" if "uploads" in request.path else root
        return 200, f' \n<?xml version="1.0"?><{root}><UploadId>u</UploadId><ETag>e</ETag></{root}>'

    driver, mock = mocked(answer)
    driver.copy("from", "to")
    assert "x-amz-meta-gradwire" not in mock.requests[1].headers
    ranges = [r.headers["x-amz-copy-source-range"] for r in mock.requests if is_put(r)]
    starts = range(0, size, 512 * MIB)
    assert ranges == [f"bytes={at}-{min(at + 512 * MIB, size) - 1}" for at in starts]
    assert [driver.part_bytes(n).size for n in (0, 80000 * MIB)] == [8 * MIB] * 2
    assert driver.part_bytes(80000 * MIB + 1).size == 9 * MIB


def test_parts_go_through_signed_urls(driver, route, boto, connect):
    worker = connect({"AWS_SECRET_ACCESS_KEY": "unused"})
    upload = driver.begin("a b").upload_id
    assert driver.list_uploads("a b").entries == [["a b", 0, "", upload]]
    route.fail("slow_down", is_put, times=1)
    parts = ["x" * 5 * MIB, "end"]
    urls = [driver.sign_part("a b", upload, number).url for number in (1, 2)]
    etags = [worker.put_signed(url, part).etag for url, part in zip(urls, parts, strict=True)]
    assert "Content-MD5" in route.last_headers
    driver.complete("a b", upload, *etags)
    assert boto("get_object", "a b")["Body"].read().decode() == "".join(parts)
    driver.abort("a b", upload)
    assert driver.head("a b").is_ours
    with fails(INVALID, "completed or aborted") as caught:
        worker.put_signed(urls[0], "late")
    assert "X-Amz" not in str(caught.value)


def test_large_put_does_not_wait_for_permission_to_continue(mocked):
    driver, mock = mocked(lambda request: (200, "", {"ETag": "bare"}))
    assert driver.put_signed(mock.url + "/k", "x" * 2 * MIB).etag == '"bare"'
    assert "Expect" not in mock.requests[0].headers


def test_upload_that_is_gone_is_complete_only_if_its_object_is_there(driver, route):
    def upload(body):
        name = driver.begin("k").upload_id
        return name, driver.put_signed(driver.sign_part("k", name, 1).url, body).etag

    first, second = upload("first"), upload("second")
    route.fail("lose_answer", lambda r: r.method == "POST", times=1)
    route.fail("error", lambda r: r.method == "POST", status=404, code="NoSuchUpload")
    driver.complete("k", *first)
    with fails(INVALID, "completed or aborted"):
        driver.complete("k", *second)
    assert driver.get("k", 9).body == "first"


@pytest.mark.parametrize("body", [b" \n" + error_body("InternalError"), b"  "])
def test_status_200_without_a_result_is_tried_again(driver, route, body):
    driver.put("from", "1")
    route.fail("answer", is_put, times=1, status=200, body=body)
    driver.copy("from", "to")
    assert driver.get("to", 1).body == "1"


def test_listings_read_every_page(driver, boto, route):
    names = [f"d/{number:04} +" for number in range(1003)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: boto("put_object", name), [*names, "d.e", "d/s/t", "z"]))
    assert keys_of(driver.list("d/", True)) == [*names, "d/s/t"]
    assert "continuation-token" in route.requests[-1].query
    assert keys_of(driver.list("", False)) == ["d.e", "d/", "z"]


def test_folder_object_and_repeated_directory_are_left_out(mocked):
    folder = "<Contents><Key>p/d/</Key></Contents>"
    inner = "<CommonPrefixes><Prefix>p/d/e/</Prefix></CommonPrefixes>"
    driver, _ = mocked(
        lambda request: (200, f"<ListBucketResult>{inner}{folder}{inner}</ListBucketResult>")
    )
    assert keys_of(driver.list("d/", False)) == ["d/e/"]


def test_listing_of_uploads_follows_both_markers(mocked):
    def answer(request):
        markers = query_of(request.path)
        is_last = (markers.get("key-marker"), markers.get("upload-id-marker")) == ("p/b c", "1")
        return 200, (
            f"<ListMultipartUploadsResult><IsTruncated>{str(not is_last).lower()}</IsTruncated>"
            "<NextKeyMarker>p/b c</NextKeyMarker><NextUploadIdMarker>1</NextUploadIdMarker>"
            f"<Upload><Key>p/{'a' if is_last else 'b c'}</Key><UploadId>1</UploadId></Upload>"
            "</ListMultipartUploadsResult>"
        )

    assert keys_of(mocked(answer)[0].list_uploads("")) == ["a", "b c"]


@pytest.mark.parametrize(
    ("inside", "complaint"),
    [
        ("<IsTruncated>true</IsTruncated>", "where the next page begins"),
        ("<Contents><Key>elsewhere</Key></Contents>", "not asked for"),
        ("<Contents></Contents>", "without a name"),
        ("<a>" * 999, "nested too deeply"),
        ("<Contents>", "not XML"),
        (" " * 17 * MIB, "too large"),
    ],
    ids=lambda text: text[:20],
)
def test_broken_listing_is_refused(driver, route, inside, complaint):
    route.fail("answer", status=200, body=f"<ListBucketResult>{inside}</ListBucketResult>".encode())
    with fails(INVALID, complaint):
        driver.list("", True)


def test_checks_run_side_by_side_and_leave_nothing(connect, s3, prefix):
    drivers = [connect(), connect()]
    for driver in drivers:
        driver.send("check", ".check-")
    for driver in drivers:
        driver.receive()
    assert s3.keys(prefix) == drivers[0].list_uploads("").entries == []


@pytest.mark.parametrize("header", ["If-None-Match", "If-Match"])
def test_check_refuses_a_store_that_ignores_a_condition(driver, route, prefix, header):
    route.fail("strip", headers=[header])
    with fails(INVALID, f"s3://gradwire/{prefix} .* ignores {header} on PUT"):
        driver.check(".check-")
    assert route.server.keys(prefix) == []


def test_check_names_what_is_wrong(connect, s3, route, owned):
    for variables, cause in [
        ({"AWS_ACCESS_KEY_ID": "UNKNOWN"}, "does not know the access key"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "the secret key is wrong"),
        (s3.reader_environment, "lack the permission s3:PutObject"),
    ]:
        with fails(INVALID, f"s3://gradwire/.*{cause}"):
            connect(variables).check(".check-")
    with fails(INVALID, "s3://mistyped/.*there is no such bucket"):
        owned(Driver("s3://mistyped", s3.environment)).check(".check-")
    route.refuse()
    with fails(UNREACHABLE, f"{route.endpoint} is unreachable: Connection refused"):
        connect(attempts=1).check(".check-")


@pytest.mark.parametrize(
    ("status", "code"), [(500, "Any"), (503, "SlowDown"), (429, ""), (400, "RequestTimeout")]
)
def test_passing_faults_are_tried_again_up_to_the_limit(connect, route, status, code):
    driver = connect(attempts=2)
    route.fail("error", times=3, status=status, code=code)
    with fails(UNREACHABLE, "could not write s3://"):
        driver.put("k", "1")
    driver.put("k", "1")
    assert len(route.requests) == 4


def test_pauses_grow_and_refusals_are_not_tried_again(driver, route):
    route.fail("reset", times=3)
    start = time.monotonic()
    driver.put("k", "1")
    assert time.monotonic() - start > 0.1 + 0.2 + 0.4
    route.fail("error", status=400, code="InvalidArgument")
    with fails(INVALID, "400 and the error InvalidArgument"):
        driver.put("k", "1")
    assert len(route.requests) == 5


def test_silent_store_is_given_up(connect, route):
    route.fail("hang")
    with fails(UNREACHABLE, "has been silent for 0.2 s"):
        connect(attempts=1, stall_ms=200).head("k")


@pytest.mark.parametrize("kind", ["hang", "slow_down"])
def test_request_or_pause_is_cancelled(connect, route, kind):
    driver = connect(attempts=1000, stall_ms=600_000)
    route.fail(kind)
    driver.send("head", "k")
    while not route.requests:
        time.sleep(0.01)
    driver.process.send_signal(signal.SIGUSR1)
    start = time.monotonic()
    with fails(UNREACHABLE, "could not read"):
        driver.receive()
    assert time.monotonic() - start < 2


@pytest.mark.parametrize("command", [("head", "k"), ("put", "k", "")])
def test_stores_clock_and_region_are_followed(mocked, command):
    def answer(request):
        date = {"Date": email.utils.formatdate(1_000_000_000, usegmt=True)}
        body = error_body("RequestTimeTooSkewed").decode() * is_put(request)
        if "/eu-west-1/" not in request.headers["Authorization"]:
            return 301, "", {"x-amz-bucket-region": "eu-west-1"}
        return (
            (200, "", date) if "20010909T01" in request.headers["x-amz-date"] else (403, body, date)
        )

    driver, mock = mocked(answer)
    driver.send(*command)
    driver.receive()
    assert len(mock.requests) == 3
    assert "/20010909/eu-west-1/" in query_of(driver.sign_get("k").url)["X-Amz-Credential"]


def test_expired_url_may_be_replaced_and_is_not_tried_again(driver, s3, route):
    driver.put("k", "1")
    where = {"Bucket": s3.bucket, "Key": "k"}
    url = s3.client.generate_presigned_url("get_object", where, ExpiresIn=1)
    time.sleep(2.1)
    with fails(UNREACHABLE, "expired"):
        driver.get_signed(url, 0, 1)
    route.fail("answer", status=403, body=error_body("AccessDenied", "Request has expired"))
    with fails(UNREACHABLE, "expired"):
        driver.get_signed(driver.sign_get("k").url, 0, 1)
    assert len(route.requests) == 2


@pytest.mark.parametrize("code", ["SignatureDoesNotMatch", "AccessDenied", "Odd", "token-4321"])
def test_errors_repeat_no_secret(mocked, code):
    def answer(request):
        return 403, error_body(code, f"{request.path} {request.headers} {WRITER[1]}").decode()

    driver, _ = mocked(answer, {"AWS_SESSION_TOKEN": "token-4321"})
    url = driver.sign_get("k").url.replace("//", "//user:password@")
    for command in ("put", "k", ""), ("get_signed", url, 0, 1):
        driver.send(*command)
        with fails(INVALID, "/p/k: ") as caught:
            driver.receive()
        for secret in "token-4321", WRITER[1], "Signature=", "password":
            assert secret not in str(caught.value)


def test_permission_that_aws_names_is_passed_on(driver, route):
    denial = "User: arn:aws:iam::1:user/u is not authorized to perform: kms:Decrypt on resource"
    route.fail("answer", status=403, body=error_body("AccessDenied", denial))
    with fails(INVALID, "lack the permission kms:Decrypt$"):
        driver.get("k", 1)


def test_certificate_must_come_from_a_trusted_authority(mocked, tmp_path):
    pki = certificates.mount(tmp_path, certificates.authority("ca").issue("localhost").files())
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pki / "tls.crt", pki / "tls.key")
    (tmp_path / "config").write_text(f"[default]\nca_bundle = {pki / 'ca.crt'}\n")

    def connect(**variables):
        return mocked(lambda request: (200, "", {"ETag": '"e"'}), variables, tls)

    with fails(INVALID, "is not trusted.*AWS_CA_BUNDLE"):
        connect()[0].put("k", "")
    connect(AWS_CONFIG_FILE=tmp_path / "config")[0].put("k", "")
    worker, mock = connect(AWS_CA_BUNDLE=pki / "ca.crt")
    worker.put_signed(mock.url + "/k", "1")
    assert "Content-MD5" not in mock.requests[0].headers


def test_proxy_variable_is_honoured(mocked, owned):
    proxy = owned(Mock(lambda request: (200, "")))
    driver, mock = mocked(lambda request: (500, ""), {"http_proxy": proxy.url, "no_proxy": ""})
    driver.put("a/../b", "")
    assert [request.path for request in proxy.requests] == [f"{mock.url}/bucket/p/a/../b"]
