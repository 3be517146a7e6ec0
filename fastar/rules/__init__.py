"""The interface of learning rules, their loader, and the built-in rules that implement it."""
