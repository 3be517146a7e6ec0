"""Compare a simulation with the theory, using only h5py: python read_with_h5py.py first.h5"""

import sys

import h5py
import numpy as np

with h5py.File(sys.argv[1]) as file:
    print(file.attrs["title"])
    alpha, replicas = file["simulation/alpha"][:], file["simulation/eps_g"][:]
    theory = np.interp(alpha, file["theory/alpha"], file["theory/eps_g"])

print(f"{'alpha':>10} {'theory':>10} {'mean':>10} {'spread':>10}")
for row in np.transpose([alpha, theory, replicas.mean(axis=0), replicas.std(axis=0)])[::10]:
    print(*(f"{value:10.4g}" for value in row))
