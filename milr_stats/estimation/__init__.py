"""One likelihood engine that sums blocks of whole bags, and its solvers."""
