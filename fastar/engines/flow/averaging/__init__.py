"""The methods that average a rule's steps over patterns, for the flow equation.

At a given state, each method computes the `Averages` of each cluster: the drift ⟨F_k ξ⟩, the
diffusion ⟨F_k F_j⟩ and the mean steps. It has a Python class, an `Averaging`, which states its cost
and precision, and a named tuple for kernels, an `Averager`. `base` defines both, and `selection`
picks the cheapest method that supports a model.

`exact` evaluates the rule's closed formulas, or sums over the signs of its fields.

`monte_carlo` works for any rule, by the method that `fastar.engines.sampling` describes. Its
samples are organised in these levels:

- A *repeat* is an independent solution of the flow. The scatter of ten gives the error bar.
- An *epoch* selects a repeat's scramble of the Sobol points. All evaluations within a solver step
  share it, so that the step's error estimate is not dominated by noise. The next step has a new
  epoch, so that sampling errors average out along the trajectory. A new pilot run is made at the
  start of a step if the state has moved far enough.
- A *part* is a fixed range of an epoch's batches. Threads take whole parts, whose sums are added in
  order, so the result does not depend on the threads. The first few parts give a cheap estimate,
  from which the later stages of a step take only the change of the rates.
- A *batch* has one or more bags in each SIMD lane. `sampler` is the loop over parts and batches.
"""
