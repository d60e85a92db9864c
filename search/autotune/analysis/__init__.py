"""What a kernel's code says before it runs: the roles of its arguments, and whether its threads
could race.
"""
