"""The facts that tell one elastic program from another, as the library takes them."""

import enum
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


class Kind(enum.IntEnum):
    """When a difference counts as a change. The numbers are the library's."""

    SETTING = 0  # always
    MODEL = 1  # always, and no checkpoint can be continued across it
    START = 2  # unless the program joins workers that are running
    RESULT = 3  # only if the program would be given a finished job's result


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def shorten(text: str, limit: int) -> str:
    """Printable ASCII that still differs whenever the whole text does."""
    text = text if text.isascii() and text.isprintable() else ascii(text)[1:-1]
    return text if len(text) <= limit else f"{text[: limit - 15]}... (#{digest(text)})"


@dataclass
class Trait:
    """It is compared with the job's trait of the same name and scope, if the job has one."""

    name: str
    value: str
    """Must be equal. Beside a sketch, it only says what a difference means."""
    kind: Kind = Kind.SETTING
    scope: str = ""
    sketch: tuple[float, ...] = ()
    tolerance: float = 0
    """For the distance between two sketches. The larger of their tolerances counts."""

    def __post_init__(self) -> None:
        self.name, self.scope = shorten(self.name, 95), shorten(self.scope, 200)
        self.value = shorten(self.value, 140 if self.sketch else 63)

    @classmethod
    def from_checkpoint(cls, stored: Mapping[str, Any]) -> "Trait":
        return cls(
            stored["name"],
            stored["value"],
            Kind[stored["kind"].upper()],
            stored["scope"],
            tuple(map(float, stored.get("sketch", ()))),
            float(stored.get("tolerance", 0)),
        )

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, (*self.sketch, self.tolerance)))

    def matches(self, other: "Trait") -> bool:
        if not self.sketch:
            return self.value == other.value
        return math.dist(self.sketch, other.sketch) <= max(self.tolerance, other.tolerance)
