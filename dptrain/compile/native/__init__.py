"""C++ kernels that stand in for the hot operations of a graph compiled for a CPU."""
