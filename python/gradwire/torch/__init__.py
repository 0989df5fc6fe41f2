"""Gradwire for PyTorch: `register` for a DistributedDataParallel model, or the `Elastic` loop."""

from gradwire.torch._elastic import Elastic
from gradwire.torch._hook import Hook, register

__all__ = ["Elastic", "Hook", "register"]
