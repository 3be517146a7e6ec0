"""The model that every engine receives: a rule with its parameters, teachers and data."""

from fastar.model.keys import get_model_keys
from fastar.model.model import Model, build_model

__all__ = ["Model", "build_model", "get_model_keys"]
