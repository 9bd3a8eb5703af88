"""Where a run stands, whether a problem is written rightly, and what the theorems promise."""
