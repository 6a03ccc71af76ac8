"""Run an optimizer's update on the weights' owners, in buckets that can be actions of a plan."""
