"""Gradwire averages gradients through its aggregation servers.

`gradwire.Exchange` does so for NumPy arrays and any other buffer. For PyTorch, import
`gradwire.torch`.
"""

import pkgutil

from gradwire._connection import Error
from gradwire._exchange import Exchange
from gradwire._steps import Outcome, Statistics

# Stubs that are generated from the .proto files make a package `gradwire.v1` somewhere else.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = ["Error", "Exchange", "Outcome", "Statistics"]
