"""From a spec to a result file: `spec` reads it, `execution` runs it, and `storage` writes it."""
