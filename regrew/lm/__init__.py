"""Fine-tune a language model against a Python checker. It needs the extra `lm`, and no PyTorch."""

from regrew.lm.answers import problem
from regrew.lm.loading import load
from regrew.lm.model import Model

__all__ = ["Model", "load", "problem"]
