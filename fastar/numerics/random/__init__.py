"""Random numbers: vectorised SFC64 streams, scrambled Sobol points, and variates from both."""
