"""The parameters that are never trained. Every worker has its own, so no saved state holds them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gradwire._connection import Error
from gradwire.torch import _sketch

_SMALL_BYTES = 16 * 2**20


def _checksum(tensor: Tensor) -> Tensor:
    return _sketch.column_sums(_sketch.as_rows(tensor))


class Frozen:
    """Made before the first step. One that the loop changes all the same is saved from then on.

    Going back to the start then needs its first values. Those are kept unless they are large beside
    the other parameters, as a base model is and a teacher is not.
    """

    def __init__(self, parameters: Mapping[str, Tensor], all_named: Mapping[str, Tensor]) -> None:
        self.parameters, self._all_named = parameters, all_named
        own_bytes = sum(each.nbytes for each in parameters.values())
        other_bytes = sum(each.nbytes for each in all_named.values()) - own_bytes
        self.is_large = own_bytes > max(_SMALL_BYTES, 2 * other_bytes)
        self.is_minor = own_bytes <= other_bytes
        """Leaving them out of the job's result would gain little."""
        self._checksums = {name: _checksum(each) for name, each in parameters.items()}
        kept = {} if self.is_large else parameters
        self._copies = {name: each.detach().to("cpu", copy=True) for name, each in kept.items()}

    def _is_unchanged(self, name: str) -> bool:
        return torch.equal(_checksum(self.parameters[name]), self._checksums[name])

    def unchanged(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.parameters.items() if self._is_unchanged(name)}

    def first_values(self, name: str) -> Tensor:
        """Mostly the parameter itself, which loading then copies onto itself at no cost."""
        if name not in self._all_named:
            return torch.empty(0)  # of a part that an edited program has dropped
        if name not in self.parameters or self._is_unchanged(name):
            return self._all_named[name]
        if self.is_large:
            raise Error(
                f"the loop has changed the frozen parameter {name}, whose first values were too"
                " large to keep: leave it trainable until the Elastic is made, and freeze it just"
                " before `run`"
            )
        return self._copies[name]
