"""Pickles from gputok 1.0 name `Text` by this module, so it must stay importable."""

from gputok.inputs.text import Text, TrustedText

__all__ = ["Text", "TrustedText"]
