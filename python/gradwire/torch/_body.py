"""One run of the loop's body, in which workers can share small results and divide tasks."""

import hashlib
import json
from collections import Counter
from typing import Any

from gradwire._library import SHARED_BYTES
from gradwire._worker import Step, Worker


class Body:
    """Results are JSON's values, other than None."""

    def __init__(self, worker: Worker, step: Step) -> None:
        self.worker, self.step = worker, step
        self._uses: Counter[str] = Counter()

    def new_key(self, purpose: str) -> int:
        """The same on all workers for their nth use of a purpose. The next 2**32 keys are free."""
        self._uses[purpose] += 1
        digest = hashlib.sha256(f"{purpose} {self._uses[purpose]}".encode()).digest()
        return int.from_bytes(digest[:8], "little") >> 1

    def share(self, key: int, result: object) -> bool:
        """Returns false if the result is too large, and each worker must compute it by itself."""
        content = json.dumps(result, separators=(",", ":")).encode()
        if len(content) <= SHARED_BYTES:
            self.worker.share(key, content)
        return len(content) <= SHARED_BYTES

    def shared(self, key: int) -> Any:
        """The first result that any worker has shared for the key, or None."""
        return json.loads(self.worker.shared(key) or "null")
