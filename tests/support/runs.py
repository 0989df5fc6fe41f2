"""A job without a last step, which cannot end before a test's fault however fast the machine is."""

from jobs import add_worker, history, result_of, wait_until, weights_digest

ENDLESS = {
    "train.steps": 10**8,
    "train.log_every": 10**8,
    "train.eval_every": 7,
    "optimizer.schedule": "constant",
    "checkpoint.every": 0,
}


class Run:
    """A job on a cluster. Its nodes are w0, w1 and so on, and s0, s1 and so on."""

    def __init__(self, job, cluster):
        self.job, self.cluster = job, cluster
        self.output = cluster.state / "jobs/tiny"
        self.workers, self.servers = [], []

    def add_worker(self, *options, **where):
        name = f"w{len(self.workers)}"
        self.workers.append(add_worker(self.cluster, "--name", name, *options, **where))
        return self.workers[-1]

    def add_server(self, *options):
        name = f"s{len(self.servers)}"
        self.servers.append(self.cluster.add("server", "--threads", 1, "--name", name, *options))
        return self.servers[-1]

    def start(self, workers, servers=1, settings=None):
        for _ in range(servers):
            self.add_server()
        for _ in range(workers):
            self.add_worker()
        self.settings = ENDLESS | (settings or {})
        assert result_of(self.job.submit(self.cluster, settings=self.settings))[0] == 0
        self.advance()

    def command(self, *arguments):
        code, result = result_of(self.cluster.spawn(*arguments))
        assert code == 0, result
        return result

    def status(self):
        status = self.command("status", "tiny")
        assert status["state"] != "failed", status["error"]
        return status

    def advance(self, steps=10):
        goal = self.cluster.last_step("tiny") + steps
        wait_until(lambda: self.cluster.last_step("tiny") >= goal)

    def await_nodes(self, **counts):
        """Until the job has that many workers or servers, and moves."""
        wait_until(lambda: counts.items() <= self.status().items())
        self.advance()

    def await_waiting(self, words):
        wait_until(lambda: words in self.status().get("waiting_for", ""))

    def events(self, *kinds):
        return [event for event in self.status()["events"] if event["kind"] in kinds]

    def await_event(self, kind, naming="", seconds=30):
        """The first such, once the job has moved on from it."""

        def finished():
            found = [event for event in self.events(kind) if naming in event["cause"]]
            return found and "first_step_seconds" in found[0] and found[0]

        return wait_until(finished, seconds)

    def save(self):
        return self.command("checkpoint", "tiny")["checkpoint_step"]

    def end_with_the_undisturbed_bits(self, rolled_back=False):
        self.advance()
        step = self.save()
        assert bool(self.events("rolled_back")) == rolled_back
        digest, lines = weights_digest(self.output / f"step-{step}"), history(self.output)
        self.cluster.stop()
        expected = self.job.train(self.settings | {"train.steps": step}).result
        assert digest == expected["digest"]
        assert lines[: step - 1] == history(self.job.output)[:-1]  # its last step validates
