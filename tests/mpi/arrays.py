"""An mpi4py program: pickled objects, buffers and collectives. Rank 0 prints the last sum."""

import array

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
left, right = (rank - 1) % size, (rank + 1) % size

assert world.sendrecv({"from": rank, "bulk": "x" * 100_000}, right, source=left) == {
    "from": left, "bulk": "x" * 100_000}
assert world.allgather(rank) == list(range(size))
assert world.alltoall([(rank, to) for to in range(size)]) == [(of, rank) for of in range(size)]

values = array.array("d", [rank + 1]) * 200_000
world.Allreduce(MPI.IN_PLACE, values)
assert set(values) == {size * (size + 1) / 2}
if rank == 0:
    print(f"sum {values[0]:g}")
