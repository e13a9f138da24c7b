"""From ids back to text. The result is Python strings, so this always runs on the CPU."""
