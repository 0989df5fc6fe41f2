"""Gradwire for Hugging Face's Trainer."""

from gradwire.transformers._trainer import Trainer

__all__ = ["Trainer"]
