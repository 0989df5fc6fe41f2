"""The memory that an elastic step's gradients are sent from, and that their averages arrive in."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire._arguments import Entry

_ALIGNMENT = 64  # in values


def _is_only_ours(tensor: Tensor) -> bool:
    """A storage that cannot be resized is another library's, such as NumPy's."""
    storage = tensor.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)
    return storage.resizable() and users == 2  # `tensor` and `storage`


class GradientMemory:
    """Slots take turns at two sides, so that one is computed while the other leaves.

    On the CPU a gradient is borrowed: it leaves from where autograd has put it. On a GPU it is
    copied to its side's place, since time for a copy is cheaper there than memory, and a CUDA graph
    writes every slot's gradients to the same addresses. Side 0's places are the averages.
    """

    def __init__(self, entries: Sequence[Entry], device: torch.device) -> None:
        self._entries, self._device = entries, device
        self._types: list[torch.dtype] = [getattr(torch, entry.dtype) for entry in entries]
        self._spares: dict[int, Tensor] = {}  # side 1's places
        self._borrows = device.type == "cpu"
        # By side and index. Each stays until its successor comes: if all were freed at once, malloc
        # would return their pages, and faulting those in again takes longer than a copy.
        self._borrowed: tuple[dict[int, Tensor], ...] = ({}, {})
        self._is_uncommitted = False  # something was borrowed since the last commit

    @functools.cached_property
    def averages(self) -> list[Tensor]:
        """Views of one block for each type."""
        sizes = [math.prod(entry.shape) for entry in self._entries]
        views = {}
        for dtype in set(self._types):
            indices = [index for index, each in enumerate(self._types) if each == dtype]
            spans = [-(-sizes[index] // _ALIGNMENT) * _ALIGNMENT for index in indices]
            block = torch.zeros(sum(spans), dtype=dtype, device=self._device)
            for index, part in zip(indices, block.split_with_sizes(spans), strict=True):
                views[index] = part[: sizes[index]].view(self._entries[index].shape)
        return [views[index] for index in range(len(sizes))]

    def place(self, side: int, index: int) -> Tensor:
        if side == 0:
            return self.averages[index]
        if index not in self._spares:
            self._spares[index] = torch.empty_like(self.averages[index])
        return self._spares[index]

    def hold(self, side: int, index: int, gradient: Tensor) -> Tensor:
        """Gives the gradient as the library reads it. The side's earlier slot must have left."""
        gradient = gradient.detach()
        is_plain = type(gradient) is Tensor and gradient.is_contiguous() and not gradient.is_neg()
        if self._borrows and is_plain and gradient.dtype == self._types[index]:
            self._borrowed[side][index] = gradient
            self._is_uncommitted = True
            return gradient
        return self.place(side, index).copy_(gradient)

    def is_shared(self, side: int) -> bool:
        """Whether the program could still write to something that this side has borrowed."""
        return self._borrows and not all(map(_is_only_ours, self._borrowed[side].values()))

    def begin_step(self) -> None:
        if self._is_uncommitted and self._borrows:
            self._stop_borrowing()

    def commit_step(self) -> None:
        self._is_uncommitted = False

    def _stop_borrowing(self) -> None:
        """After a step that was called off.

        A write to a frozen server may read its gradients for as long as the job is open, so they
        are never freed. Later ones are copied, into that memory, or each fault would add to it.
        """
        self._borrows = False
        for borrowed in self._borrowed:
            for index, gradient in borrowed.items():
                if _is_only_ours(gradient):
                    self._spares.setdefault(index, gradient)
