"""What a worker reads from its own disk for a job, and what it refuses to."""

import itertools
import shutil

import pytest
from cluster import Cluster
from jobs import Job, gradwire, result_of


class Site:
    """A worker that allows `root`, and one glob beside it. `private` has the same files."""

    def __init__(self, directory, cluster, stubs):
        self.job, self.cluster, self.stubs = Job(directory), cluster, stubs
        self.numbers = itertools.count()
        self.root, self.private = directory / "root", directory / "root-private"
        self.digest = self.job.train({"train.steps": 2}).result["digest"]
        for place in (self.root, self.private):
            (place / "shards").mkdir(parents=True)
            shutil.copy(self.job.data, place / "shards/a.txt")
            shutil.copytree(self.job.output / "final", place / "model")
        (directory / "alias").symlink_to("root")
        allowed = ["--data-root", directory / "alias", "--data-path", self.private / "sh*"]
        cluster.add("server")
        cluster.add("worker", "--device", "cpu", "--threads", 1, *allowed)

    def mounted(self, path, **more):
        settings = {"name": f"j{next(self.numbers)}", "train.steps": 2, "data.mounted": "true"}
        settings |= {"data.path": path, **more}
        return result_of(self.job.submit(self.cluster, "--wait", settings=settings))[1]

    def tuned(self, model):
        """`submit` always uploads a model, but a request need not."""
        import grpc

        messages, name = self.stubs, f"j{next(self.numbers)}"
        settings = {"name": name, "model.from": model, "data.path": self.root / "shards"}
        settings |= {"train.steps": 1, "train.batch": 2}
        pairs = [messages.Setting(key=key, value=str(value)) for key, value in settings.items()]
        with grpc.insecure_channel(self.cluster.address) as channel:
            service = self.stubs.CoordinatorStub(channel)
            service.SubmitJob(messages.SubmitJobRequest(settings=pairs))
        return result_of(self.cluster.spawn("wait", name))[1]


@pytest.fixture(scope="module")
def site(tmp_path_factory, stubs):
    with Cluster() as cluster:
        yield Site(tmp_path_factory.mktemp("site"), cluster, stubs)


def refusal(result, path):
    """What it says after the path."""
    assert result["state"] == "failed"
    _, named, reason = result["error"].partition(f" {path} ")
    assert named
    assert "--data-root" in reason
    return reason


def test_whatever_leads_into_a_root_is_read(site):
    (site.root / "inward").mkdir()
    (site.root / "inward/a.txt").symlink_to("../shards/a.txt")
    paths = ["root/shards/a.txt", "alias/sh*/*.txt", "root/inward", "root-private/sh*"]
    paths += ["root-private/model/../../root/shards", "root-private/missing/../../root/shards"]
    for path in paths:
        assert site.mounted(site.job.directory / path)["digest"] == site.digest, path


def test_a_path_outside_is_refused_in_the_same_words_whether_or_not_it_exists(site):
    (site.root / "out").symlink_to(site.private)
    (site.root / "loop").symlink_to("loop")
    paths = ["root-private/shards/a.txt", "root-private/missing", "root-private/shards/*", "ro*"]
    paths += ["root/../root-private/shards", "root/out/shards", "root/out/missing", "root/loop"]
    paths = [site.job.directory / path for path in paths]
    reasons = {refusal(site.mounted(path), path) for path in paths}
    held_out = site.private / "shards/a.txt"
    result = site.mounted(site.root / "shards", **{"data.validation": held_out})
    assert reasons == {refusal(result, held_out)}


@pytest.mark.parametrize("target", ["shards/a.txt", "shards", "missing"])
def test_a_directory_or_a_glob_does_not_lead_out(site, target):
    link = site.root / f"to-{target.replace('/', '-')}/deep/b.txt"
    link.parent.mkdir(parents=True)
    link.symlink_to(site.private / target)
    for path in (link.parents[1], link.parents[1] / "**/*.txt"):
        refusal(site.mounted(path), link)


def test_a_model_and_each_of_its_files_must_lie_in_a_root(site):
    assert site.tuned(site.root / "model")["state"] == "succeeded"
    refusal(site.tuned(site.private / "model"), site.private / "model")
    linked = shutil.copytree(site.root / "model", site.root / "linked")
    (linked / "tokenizer.json").symlink_to(site.private / "shards/a.txt")
    refusal(site.tuned(linked), linked / "tokenizer.json")
    (linked / "additional_chat_templates").mkdir()
    template = (linked / "tokenizer.json").rename(linked / "additional_chat_templates/a.jinja")
    refusal(site.tuned(linked), template)


def test_a_root_must_be_a_directory(job):
    for root, words in [(job.data, "is not a directory"), (job.directory / "no", "could not find")]:
        outcome = gradwire("worker", "--coordinator", "127.0.0.1:1", "--data-root", root)
        assert outcome.code == 2
        assert "--data-root" in outcome.stderr
        assert words in outcome.stderr
