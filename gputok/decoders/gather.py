from gputok.backends.request import IGNORED_ID

__all__ = ["IGNORED_ID"]
