"""A namespace of a cluster, as its user sees it."""

import json
import re
import subprocess

from cluster import PROGRAM, ROOT, last_json
from installed import environment, run
from jobs import wait_until
from watching import find_tool

CHART = ROOT / "deploy/helm"


class Namespace:
    def __init__(self, name, within, context, scratch):
        """`within` goes before every command. Without a `context`, it must choose the cluster."""
        assert find_tool("kubectl"), "kubectl is not installed"
        assert find_tool("helm"), "helm is not installed"
        self.name, self.within, self.scratch = name, within, scratch
        self._kubectl = [*within, find_tool("kubectl"), "--namespace", name]
        self._helm = [*within, find_tool("helm"), "--namespace", name]
        if context:
            self._kubectl += ["--context", context]
            self._helm += ["--kube-context", context]
        self._kubectl += ["--cache-dir", scratch / "kubectl"]
        self._forwarder = None
        self.variables = {}

    def kubectl(self, *arguments):
        return run(*self._kubectl, *arguments)

    def helm(self, *arguments, values=None):
        if values is not None:
            (self.scratch / "values.json").write_text(json.dumps(values))
            arguments += ("--values", self.scratch / "values.json")
        return run(*self._helm, *arguments)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def create(self, thing, *options):
        (self.scratch / "thing.json").write_text(json.dumps(thing))
        self.kubectl("create", "--filename", self.scratch / "thing.json", *options)

    def pods(self, role):
        found = self.get("pods", f"--selector=app.kubernetes.io/component={role}")["items"]
        return {pod["metadata"]["name"]: pod for pod in found}

    def await_rollout(self):
        self.kubectl("rollout", "status", "statefulset,deployment", "--timeout=180s")

    def follow(self, commands):
        """Runs shell commands whose kubectl is this namespace's, and returns what they print."""
        define = f'kubectl() {{ {" ".join(map(str, self._kubectl))} "$@"; }}'
        return run("bash", "-ec", f"{define}\n{commands}", env={"TMPDIR": self.scratch})

    def connect(self):
        """Forwards a free port to the coordinator, as is needed again for each of its pods."""
        self.disconnect()
        self.kubectl("wait", "--for=create", "pod/gradwire-coordinator-0", "--timeout=180s")
        self.kubectl(
            "wait", "--for=condition=Ready", "pod/gradwire-coordinator-0", "--timeout=180s"
        )
        log = self.scratch / "port-forward.log"
        with log.open("w") as output:
            self._forwarder = subprocess.Popen(
                [
                    *self._kubectl,
                    "port-forward",
                    "--address=127.0.0.1",
                    "service/gradwire",
                    ":7070",
                ],
                env=environment(),
                stdout=output,
                stderr=output,
            )
        found = wait_until(lambda: re.search(r"from (127\S+) ", log.read_text()))
        self.variables["GRADWIRE_COORDINATOR"] = found[1]

    def disconnect(self):
        if self._forwarder:
            self._forwarder.kill()
            self._forwarder.wait()

    def gradwire(self, *arguments):
        return last_json(run(*self.within, PROGRAM, *arguments, "--json", env=self.variables))

    def describe(self):
        """For a test that has failed."""
        print(self.kubectl("get", "pods,events"))
        for pod in self.kubectl("get", "pods", "--output=name").split():
            print(f"--- {pod}")
            subprocess.run([*self._kubectl, "logs", "--tail=60", pod], check=False, timeout=60)
