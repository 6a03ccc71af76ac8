"""Run time: one batch through the replicas, forward and backward."""
