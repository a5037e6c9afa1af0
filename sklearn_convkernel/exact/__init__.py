"""The exact kernels of infinitely wide Myrtle networks."""
