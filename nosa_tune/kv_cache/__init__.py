"""What a cache holds, in memory and in a file. Nothing here computes."""
