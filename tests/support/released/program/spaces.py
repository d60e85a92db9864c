SPACES = {"row_sum": {"TILE": [256], "num_warps": [4], "num_stages": [3]}}
