"""The path of a call: plans, traces, compiled programs, and the caches behind them."""
