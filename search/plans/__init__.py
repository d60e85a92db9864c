"""The tuner's client for templates, and for the plans that are made of them."""
