"""Which of a kernel's constants are free tiles, going by its source and that of its helpers.

A *tile* is a constant that is the length of an `arange`, and also a step: of a loop, or from one
program to the next. It is *free* if the kernel's results are the same for any of its values, at
every length. No test can show that, so the kernel is run on symbols (`tracing`), and each tile is
judged on what that run reads and writes (`judging`).
"""
