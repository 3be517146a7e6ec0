"""The engines, which solve a model: the flow for N → ∞, and the simulations at finite N."""
