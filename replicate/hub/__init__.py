"""Spread KerasHub's `generate`, whose loop stops on the whole batch."""
