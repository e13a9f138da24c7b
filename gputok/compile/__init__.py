"""A `Spec` to tables, and the analyses of a pipeline. Nothing here knows a device."""
