"""From tokens to what a model takes: templates, truncation, windows, padding and packing."""
