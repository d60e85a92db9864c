"""Scoring blocks and picking them, in prefill."""
