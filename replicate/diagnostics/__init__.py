"""Check and measure a parallel model, or the machine, on the user's own data and hardware.

A parallel model and a batch come in, and a report comes out. The model is left as it was.
"""
