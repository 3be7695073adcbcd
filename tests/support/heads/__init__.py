"""Tiny models with a trained MTP head, one of each family, and a naive oracle. Shares no code with the package."""

from tests.support.heads.files import save_model
from tests.support.heads.models import MODELS

__all__ = ["MODELS", "save_model"]
