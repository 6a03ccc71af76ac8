"""Build time: what a model computes, and where each part of it should run."""
