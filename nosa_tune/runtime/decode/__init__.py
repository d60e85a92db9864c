"""Generation from a filled cache, one token for each sequence at a time."""
