"""Bundled models, recipes, grids and reference tables."""
