"""Every position in the training data, and the seeds that make it repeatable."""
