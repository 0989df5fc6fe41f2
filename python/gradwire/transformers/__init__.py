"""Gradwire for Hugging Face: the elastic `Trainer`, or `register` for the hook in a stock one."""

from gradwire.transformers._callback import register
from gradwire.transformers._trainer import Trainer

__all__ = ["Trainer", "register"]
