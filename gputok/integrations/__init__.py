"""gputok inside other libraries. Importing gputok imports none of those libraries."""

from typing import Any

from gputok.errors import check_installed
from gputok.tokenizer import ADAPTERS, Tokenizer


def _as_transformers(tok: Tokenizer) -> Any:
    check_installed("transformers", "transformers")
    from gputok.integrations.transformers import GputokTokenizer

    return GputokTokenizer(tok)


ADAPTERS["transformers"] = _as_transformers
