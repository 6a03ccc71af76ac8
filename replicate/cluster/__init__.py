"""Train one model in several processes, each with its own devices."""
