"""Train one model in several processes, each with its own devices.

`TF_CONFIG`, or the variables of SLURM or `mpiexec`, come in at `membership.join_cluster`. The
workers meet at the chief, prove a secret and start MPI. A process group comes out, which sums and
gathers across them, and a model class that keeps them in step.
TensorFlow's own collectives would need its server, which runs any graph that anyone sends it.
"""
