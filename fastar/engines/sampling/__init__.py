"""Quasi-Monte Carlo sampling of a rule's bags at a fixed state.

The task is to estimate the mean of a rule's outputs, its steps or its error, over bags of L
patterns. In one cluster a pattern is a standard normal vector ξ with K + M coordinates, and the
fields are (J, B) ξ + means. The first coordinates span the teachers' frame ("along"), and the last
K the students' parts outside it ("across").

Bags are processed in batches, with a bag in each SIMD lane. A batch passes through these steps:

1. `batch` draws the patterns from scrambled Sobol points, which are stratified best in their first
   dimensions.
2. `alignment` applies an orthogonal map that lays those dimensions along the students, since most
   rules are discontinuous where a student's field changes sign.
3. `importance` concentrates one field of some bags near a threshold of the rule, and gives each bag
   a weight that compensates. Near a teacher, all errors lie in that narrow region.
4. `antithetic` repeats the remaining steps for each reflection and permutation of the coordinates
   that leaves the state nearly unchanged. Noise that would break the symmetry then cancels.
5. `batch` computes the fields and applies the rule. `bag_means` can average `bag` over several
   groupings of the same patterns, or mix patterns of several clusters in a bag.
6. The caller sums the weighted outputs. From the steps it may subtract a multiple of the rule's
   known term, a control variate whose exact mean it adds back.

`flow.averaging.sampler` is this loop in full. The sampled ε_g and the diffusion use parts of it.

A `SamplingPlan` (`plan`) says which of these methods apply. `pilot` chooses it from trial runs on
bags that enter no average, and `threshold_scan` finds the thresholds once for each rule. The plan
holds importance widths relative to the student–teacher angles, so it stays useful as they shrink.

The estimate is unbiased under every plan: each scrambled point is uniform, steps 2 and 4 preserve
the normal distribution, and the weights undo step 3. A poor plan only raises the variance or the
cost. The points are not independent, so an error estimate needs several independent scrambles.
"""
