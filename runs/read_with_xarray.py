"""Compare a simulation with the theory, using xarray: python read_with_xarray.py first.h5"""

import sys

import fastar

result = fastar.load(sys.argv[1])
replicas = result["simulation"].eps_g
deviation = replicas.mean("replica") - result["theory"].eps_g  # at the alphas that both have
error = replicas.std("replica", ddof=1) / replicas.sizes["replica"] ** 0.5

print(result.attrs["title"])
print("The gap to the theory, in standard errors:")
print((deviation / error).isel(alpha=slice(1, None, 10)).to_series().round(2).to_string())
