"""Start MPI, and wait for a line while its port is open and again after it: held_open.py"""

import os

from replicate.cluster import config, mpi
from replicate.cluster.liveness import Liveness
from replicate.cluster.rendezvous import Rendezvous

connect_all = mpi._connect_all


def connect_when_told(world):
    print("open", flush=True)
    input()
    connect_all(world)


mpi._connect_all = connect_when_told
mpi.start_among(Liveness(Rendezvous(config.parse(os.environ["TF_CONFIG"]), 120)), "job")
print("closed", flush=True)
input()
world = mpi.load().COMM_WORLD
print(mpi.gather(world, world.rank), flush=True)
