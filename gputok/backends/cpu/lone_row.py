"""Takes one short string to a list of ids, through buffers that are set up once."""

import numpy as np

from gputok.backends.cpu.workspace import Workspace
from gputok.inputs.rows import ADDRESS, ASCII, COUNT, ENTRY, WIDTH

MOST_CHARS = 1 << 14


class LoneRow:
    def __init__(self, workspace: Workspace) -> None:
        data, entry = np.empty(4 * MOST_CHARS, np.uint8), np.zeros(ENTRY, np.int64)
        entry[ADDRESS], entry[WIDTH] = data.ctypes.data, ASCII  # As with ASCII, the bytes need no check.
        self._workspace, self._table = workspace, entry.ctypes.data
        # Python reads and writes a memoryview several times faster than an array.
        self._data, self._entry = data.data, entry.data
        self._ids, self._offsets = (tensor.numpy().data for tensor in workspace.output[:2])

    def encode(self, text: str, specials: int) -> list[int] | None:
        """None if the text is not Unicode, or outgrows the workspace."""
        try:
            data = text.encode()
        except UnicodeEncodeError:
            return None
        self._data[: len(data)], self._entry[COUNT] = data, len(data)
        if self._workspace.run_rows(self._table, 0, 1, 0, specials):
            return None
        return self._ids[: self._offsets[1]].tolist()
