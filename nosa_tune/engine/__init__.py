"""Running a model for one caller: prefill in waves, decode in graphs, and the memory for both."""
