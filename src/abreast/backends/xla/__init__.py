"""XLA devices, such as TPUs. torch_xla is imported only once XLA has been chosen."""
