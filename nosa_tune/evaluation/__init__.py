"""Measuring a model's speed and answers, for the commands `bench`, `quality` and `regress`."""
