"""How K and V lie in memory, and the kernels that write, summarise and move them."""
