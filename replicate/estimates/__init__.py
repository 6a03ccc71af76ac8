"""Plan a step on paper, and estimate each device's memory. No step runs, and no variable moves.

`paper` lowers the step, `estimate` plans it, `footprint` lists its buffers, and `lifetimes` finds
each device's peak. That one estimate serves `estimate_memory`, `summary()`, "auto" and the errors.
"""
