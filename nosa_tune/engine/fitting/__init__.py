"""Fitting SparDA's projections to a model, so that their forecasts pick the blocks that `sparse`
picks.
"""
