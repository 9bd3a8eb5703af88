"""Every reserved random stream: the numbers folded into a key, clear of those that count samples from 0.

Stored runs resume with these numbers, so they never change.
"""

# Folded into a step's key.
REFRESH, CORRECTION, CRITIC, REUSE = 2**30, 2**30 + 1, 2**30 + 8, 2**30 + 9
HOLD = 2**30 + 10
MONITOR, OUTPUT, ROUNDING = 2**30 + 16, 2**30 + 17, 2**30 + 18
ESTIMATORS = 2**31 - 1  # counts down, for each further estimator in a chain

# Folded into an episode's key.
RESET, TIME_LIMIT = 2**30, 2**30 + 1
