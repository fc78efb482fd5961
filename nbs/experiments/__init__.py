"""Parameterised notebooks that `scit grid` runs, one per cell."""
