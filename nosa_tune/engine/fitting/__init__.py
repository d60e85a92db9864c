"""Fitting SparDA's projections, so that their forecasts pick the blocks that a layer needs."""
