"""Masks the secrets in a job's text. docs/store.md says what counts as one, and what is missed."""

from profd.model._secrets.json_text import JsonMasker, mask_json
from profd.model._secrets.text import mask

__all__ = ["JsonMasker", "mask", "mask_json"]
