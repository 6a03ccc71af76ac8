"""Have weights and batches on the GPUs before a step needs them."""
