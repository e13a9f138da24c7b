"""The drivers: who reads which bytes, with what memory, on each kind of device."""
