"""Where a compiled model spends its time and memory."""
