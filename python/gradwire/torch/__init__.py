"""Gradwire for PyTorch: `register` for a DistributedDataParallel model, or the `Elastic` loop."""

from gradwire.torch._elastic import Elastic
from gradwire.torch._hook import Hook, register
from gradwire.torch._loader import Loader

__all__ = ["Elastic", "Hook", "Loader", "register"]
