"""Running graphs: the interpreter, stages, compiled programs, and the caches behind them."""
