"""Which of this process's finished jobs a model's weights come from, as after a pretraining.

The first weights would show that only in a program that is seeded.
"""

from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from gradwire._traits import Kind, Trait

_results = WeakTensorKeyDictionary()  # the job's name and digest, by parameter


def record(job: str, model: nn.Module, digest: str) -> None:
    for parameter in model.parameters():
        _results[parameter] = job, digest


def describe(job: str, model: nn.Module) -> list[Trait]:
    earlier = dict(_results[p] for p in model.parameters() if p in _results)
    return [
        Trait(f"the digest of job {name}, from whose weights this starts,", digest[:16], Kind.START)
        for name, digest in earlier.items()
        if name != job
    ]
