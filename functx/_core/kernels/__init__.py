"""Stand-ins for the kernels of stock layers that `vmap` or forward mode cannot run."""
