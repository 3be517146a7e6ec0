"""Run a spec on threads, in shards or over MPI, with checkpoints and bitwise identical results."""
