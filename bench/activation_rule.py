"""A user's rule with any activation, which the toolkit's tests and benchmarks share."""

from fastar import Rule


def build_rule_with_activation(activation):
    """Return a rule that learns Σ `activation`(1 + y²). The argument is valid for `log` too."""

    def compute_residual(x, y):
        total = 0.0
        for h in y:
            total += activation(1 + h * h)
        for h in x:
            total -= activation(1 + h * h)
        return total

    def step(x, y, p, f):
        rate = 0.01 * compute_residual(x, y)
        for k in range(len(x)):
            f[k] = rate * x[k]

    def error(x, y, p):
        return compute_residual(x, y) ** 2 / 2

    return Rule(step, error=error)
