"""The version of gputok. It is part of every cache key."""

VERSION = "1.2.0"
