"""Products in FP8: e4m3 weights with one scale for each output, and e4m3 inputs with one for each token."""
