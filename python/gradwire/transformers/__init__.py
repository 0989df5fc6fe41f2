"""Gradwire for Hugging Face's Trainer."""

from gradwire.transformers._callback import register

__all__ = ["register"]
