"""`ppckpt doctor`: tries this machine's devices and a directory, as a job would use them."""
