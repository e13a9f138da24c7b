"""What gputok refuses, and quickly. Each limit is far above what published tokenizers need."""

IGNORED_ID = -100  # Not a token: the label that torch's losses skip.
MAX_TOKEN_ID = (1 << 24) - 2  # Ids and ranks share words with other fields in the tables.
MAX_MERGES = (1 << 24) - 2
MAX_TOKEN_BYTES = 1 << 14
MAX_STEPS = 64  # Normalisers, pre-tokenizers or decoders in a sequence, however nested.

MAX_PATTERN_CHARS = 100_000
MAX_PATTERN_NESTING = 64
MAX_PATTERN_NODES = 20_000
MAX_PATTERN_CLASSES = 1_000
MAX_AUTOMATON_STATES = 4_096
MAX_AUTOMATON_WORK = 2_000_000  # States times nodes or symbols: a few seconds of building.

MAX_GROWTH = 256  # Bytes of normalised text for each byte of input.
MAX_STREAM_BYTES = (1 << 31) - (1 << 20)  # One stretch of text that cannot be cut.
MAX_PADDED_CELLS = 1 << 31
MAX_ALPHA = 1 << 30  # Kernels get it as a multiple of 2 ** -32, in one word.
