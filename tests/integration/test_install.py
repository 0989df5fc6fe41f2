"""What `cmake --install` and pip install. GRADWIRE_FULL_SIZE=1 builds wheels, for pip's part."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy as np
import pytest
from cluster import BUILD, PROGRAM, ROOT, last_json, read_json
from installed import attempt, environment, run, run_together
from jobs import command

MANUAL = (ROOT / "docs/install.md").read_text()
MODULE = "libgradwire-cuda.so"


def setting(name):
    return re.search(f"^{name}:\\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M)[1]


VERSION, LIB = setting("CMAKE_PROJECT_VERSION"), setting("CMAKE_INSTALL_LIBDIR")

unsanitized = pytest.mark.skipif(
    setting("GRADWIRE_SANITIZE") != "", reason="a sanitized library needs a sanitized program"
)
full_size = pytest.mark.skipif(
    os.environ.get("GRADWIRE_FULL_SIZE") != "1",
    reason="building a wheel takes minutes: set GRADWIRE_FULL_SIZE=1",
)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Not where it was installed."""
    first = tmp_path_factory.mktemp("install") / "first"
    run("cmake", "--install", BUILD, "--prefix", first)
    return first.rename(first.with_name("moved"))


def test_the_installed_program_trains(prefix, job):
    result = last_json(run(prefix / "bin/gradwire", *job.arguments(), "--json"))
    assert (result["state"], result["step"]) == ("succeeded", 12)


def test_the_library_exports_its_headers_functions_and_nothing_else(prefix):
    headers = {path.name: path.read_text() for path in prefix.glob("include/gradwire/*")}
    sources = [*ROOT.glob("common/*/include/gradwire/*"), *ROOT.glob("worker/*/include/gradwire/*")]
    assert headers == {path.name: path.read_text() for path in sources}
    declared = set(re.findall(r"^GW_API\s[^(]*?(gw_\w+)\(", "".join(headers.values()), re.M))
    assert "gw_exchange_open" in declared

    library = prefix / LIB / "libgradwire.so"
    listing = run("nm", "-D", "--defined-only", library)
    assert {line.split()[-1] for line in listing.splitlines()} == declared
    assert re.search(r"SONAME +libgradwire\.so\.0\n", run("objdump", "-p", library))


def test_the_protos_are_installed(prefix):
    installed = {path.name for path in prefix.glob("share/gradwire/proto/gradwire/v1/*")}
    assert installed == {path.name for path in ROOT.glob("proto/gradwire/v1/*.proto")}


def test_the_installed_program_finds_the_cuda_module(prefix, job):
    if not (BUILD / "lib" / MODULE).exists():
        pytest.skip("this build has no CUDA module")
    assert (prefix / LIB / MODULE).is_file()
    outcome = attempt(prefix / "bin/gradwire", *job.arguments(device="cuda"))
    assert outcome.code == 0 or re.search("no NVIDIA driver|finds no GPU", outcome.stderr)


def test_nothing_installed_names_the_checkout_or_the_first_prefix(prefix):
    texts = [path.read_text() for path in [*prefix.rglob("*.pc"), *prefix.rglob("*.cmake")]]
    for binary in [prefix / "bin/gradwire", *prefix.rglob("*.so")]:
        texts += re.findall("R(?:UN)?PATH.*", run("objdump", "-p", binary))
    assert texts
    for place in (ROOT, BUILD, prefix.with_name("first")):
        assert not any(f"{place}/" in text for text in texts)


def assert_averages(cluster, program):
    cluster.add("server")
    for output in run_together(cluster, [[program, 0], [program, 1]]):
        assert [float(line.split()[-1]) for line in output.splitlines()] == [10.5, 20.5, 30.5]


@unsanitized
def test_the_c_example_builds_with_the_manual_s_pkg_config_command(prefix, cluster, tmp_path):
    shutil.copy(ROOT / "examples/average.c", tmp_path)
    env = {"PKG_CONFIG_LIBDIR": prefix / LIB / "pkgconfig"}  # and none of the system's
    assert run("pkg-config", "--modversion", "gradwire", env=env).strip() == VERSION
    run("sh", "-c", re.search("^cc .*?-o average", MANUAL, re.M | re.S)[0], env=env, cwd=tmp_path)
    assert_averages(cluster, tmp_path / "average")


@unsanitized
def test_the_c_example_builds_with_the_manual_s_cmake_project(prefix, cluster, tmp_path):
    shutil.copy(ROOT / "examples/average.c", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(re.search("```cmake(.*?)```", MANUAL, re.S)[1])
    run("cmake", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert_averages(cluster, tmp_path / "build/average")


def test_a_build_names_the_packages_of_all_that_it_lacks(tmp_path):
    options = ["-G", "Ninja", "-DGRADWIRE_CUDA=OFF", "-DGRADWIRE_TESTS=OFF"]
    env = {"PKG_CONFIG_LIBDIR": tmp_path}
    outcome = attempt("cmake", "-S", ROOT, "-B", tmp_path, *options, env=env)
    assert outcome.code != 0
    packages = set(re.search("apt-get install (.*)", outcome.stderr)[1].split())
    assert {"libgrpc-dev", "libyaml-dev", "libsqlite3-dev"} <= packages <= set(MANUAL.split())
    assert "libdnnl-dev" not in packages


class Package:
    """The package's sources, laid out as in a wheel."""

    def __init__(self, directory):
        self.directory = shutil.copytree(ROOT / "python/gradwire", directory / "site/gradwire")
        self.env = {"PYTHONPATH": self.directory.parent}
        self.program = self.directory / "bin/gradwire"
        self.library = self.directory / "lib/libgradwire.so.0"
        self.program.parent.mkdir()
        self.library.parent.mkdir()

    def python(self, *arguments, **env):
        return attempt(sys.executable, *arguments, env=self.env | env, cwd=self.directory.parent)


@pytest.fixture
def package(tmp_path):
    return Package(tmp_path)


def test_python_m_gradwire_becomes_the_program(package, tmp_path):
    package.program.symlink_to(PROGRAM.absolute())
    assert package.python("-m", "gradwire", "trian").code == 2

    command = [sys.executable, "-m", "gradwire", "coordinator", "--listen", "127.0.0.1:0", "--json"]
    with subprocess.Popen(
        [*command, "--state", tmp_path / "state"],
        stdout=subprocess.PIPE,
        text=True,
        env=environment(package.env),
        cwd=tmp_path,
    ) as process:
        try:
            read_json(process)
            assert Path(f"/proc/{process.pid}/exe").samefile(PROGRAM)
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0


def test_python_leaves_no_mark_on_the_program_s_signals_or_environment(package):
    package.program.symlink_to(shutil.which("cat"))
    env = package.env | {"LANG": "C", "LC_ALL": "", "LC_CTYPE": ""}
    files = ["/proc/self/status", "/proc/self/environ"]
    bare = run(package.program, *files, env=env)
    launched = package.python("-m", "gradwire", *files, **env).stdout
    marks = "Sig(?:Blk|Ign).*|LC_CTYPE=[^\0]*"
    assert len(re.findall(marks, bare)) == 3
    assert re.findall(marks, launched) == re.findall(marks, bare)
    assert f"GRADWIRE_PYTHON={sys.executable}\0" in launched  # its only addition


def test_a_missing_system_library_is_named_with_its_package(package, tmp_path):
    gone = tmp_path / "libgrpc.so.0"
    (tmp_path / "a.c").write_text("int main(void) { return 0; }")
    run("cc", "-shared", tmp_path / "a.c", f"-Wl,-soname,{gone.name}", "-o", gone)
    needy = ["cc", tmp_path / "a.c", "-Wl,--no-as-needed", gone]
    run(*needy, "-o", package.program)
    run(*needy, "-shared", "-o", package.library)
    gone.unlink()

    advice = r"needs libgrpc\.so\.0, .*apt-get install libgrpc-dev"
    outcome = package.python("-m", "gradwire", "--version")
    assert outcome.code == 127
    assert re.search(advice, outcome.stderr)
    load = "from gradwire import _paths, _system; _system.load(_paths.library())"
    assert re.search(f"OSError: .*{advice}", package.python("-c", load).stderr)


def test_the_library_is_the_variable_s_or_else_the_package_s(package):
    ask = ["-c", "from gradwire import _paths; print(_paths.library())"]
    built = (BUILD / "lib/libgradwire.so").absolute()
    assert package.python(*ask, GRADWIRE_LIBRARY=built).stdout == f"{built}\n"
    assert "GRADWIRE_LIBRARY is no.so," in package.python(*ask, GRADWIRE_LIBRARY="no.so").stderr
    assert f"there is no {package.library}: install" in package.python(*ask).stderr
    package.library.symlink_to(built)
    assert package.python(*ask).stdout == f"{package.library}\n"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Of the working tree. It must need no C++ compiler, so it has no CUDA."""
    directory = tmp_path_factory.mktemp("wheel")
    env = {"CXX": "/bin/false", "CUDACXX": "/bin/false"}
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", directory, ROOT, env=env)
    (made,) = directory.iterdir()
    return made


@pytest.fixture(scope="module", params=["git", "wheel"])
def venv(request, tmp_path_factory):
    """A clean environment's bin directory, after `pip install` and nothing else."""
    source = f"git+file://{ROOT}" if request.param == "git" else request.getfixturevalue("wheel")
    directory = tmp_path_factory.mktemp(f"venv-{request.param}")
    run(sys.executable, "-m", "venv", directory)
    run(directory / "bin/pip", "install", source, cwd=directory)
    return directory / "bin"


@pytest.fixture
def python(venv):
    """Its Python, which for one test also sees our packages, behind its own: PyTorch is 6 GB."""
    (site,) = venv.parent.glob("lib/python*/site-packages")
    (site / "development.pth").write_text(sysconfig.get_path("purelib"))
    yield venv / "python"
    (site / "development.pth").unlink()


@full_size
def test_the_wheel_is_for_any_python_and_holds_stripped_binaries(wheel, tmp_path):
    assert re.fullmatch(rf"gradwire-{VERSION}-py3-none-linux_\w+\.whl", wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not re.search(r"\.py$|/$|-info/", name)}
        binaries = {"gradwire/bin/gradwire", "gradwire/lib/libgradwire.so.0"}
        assert names == {"gradwire/py.typed", *binaries}
        for name in binaries:
            assert ".debug_info" not in run("objdump", "-h", archive.extract(name, tmp_path))


@full_size
def test_pip_installs_a_program_that_trains(venv, job):
    assert run(venv / "gradwire", "--version") == f"gradwire {VERSION}\n"
    result = last_json(run(venv / "gradwire", *job.arguments(), "--json", cwd=job.directory))
    assert (result["state"], result["step"]) == ("succeeded", 12)
    assert attempt(venv / "gradwire", "train", job.directory / "none.yaml").code == 2


@full_size
def test_pip_installs_a_library_that_loads(venv, tmp_path):
    load = "from gradwire import _paths, _system as s; print(s.load(_paths.library())._name)"
    assert run(venv / "python", "-c", load, cwd=tmp_path).startswith(str(venv.parent))
    outcome = attempt(
        venv / "python", "-m", "gradwire.tokenize", "a", "--tokenizer=b", "--output=c"
    )
    assert outcome.code == 2
    assert "pip install pyarrow 'tokenizers<1'" in outcome.stderr


def stock_client(python, script, cluster):
    protos = ROOT.glob("proto/gradwire/v1/*.proto")
    outputs = ["--python_out=stubs", "--grpc_python_out=stubs"]
    os.mkdir("stubs")
    run(python, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", *outputs, *protos)
    for rank in range(2):
        np.save(f"{rank}.npy", np.full(3, rank, np.float32))
    ranks = [[python, script, "average", "job", i, 2, f"{i}.npy", f"mean{i}.npy"] for i in range(2)]
    run_together(cluster, ranks, env={"PYTHONPATH": "stubs"})
    assert np.load("mean0.npy").tolist() == [0.5] * 3


def average(python, script, cluster):
    outputs = run_together(cluster, [[python, script, rank] for rank in range(2)])
    assert [output.split()[-1] for output in outputs] == ["30.5"] * 2


def ddp(python, script, cluster):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [python, "-m", "torch.distributed.run", *meeting, "--nproc-per-node=2", script]
    (output,) = run_together(cluster, [torchrun], env={"GLOO_SOCKET_IFNAME": "lo"})
    assert float(output.split()[-1]) < 0.1


def elastic(python, script, cluster):
    digests = {output.split()[-1] for output in run_together(cluster, [[python, script]] * 2)}
    assert digests == {command(cluster, "status", "elastic-example", "--json").result["digest"]}


# How to run and check each of examples/*.py. A function gets the environment's Python, a copy of
# the script in the current directory, and a cluster with one server.
EXAMPLES = {
    "average.py": average,
    "ddp.py": ddp,
    "elastic.py": elastic,
    "stock_client.py": stock_client,
}


@full_size
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_the_python_examples_run_outside_the_checkout(name, python, cluster, tmp_path, monkeypatch):
    assert name in EXAMPLES, f"say in EXAMPLES how to run {name}"
    monkeypatch.chdir(tmp_path)
    cluster.add("server")
    EXAMPLES[name](python, shutil.copy(ROOT / "examples" / name, tmp_path), cluster)
