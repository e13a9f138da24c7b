"""Old pickles name this package. Nothing else uses it."""
