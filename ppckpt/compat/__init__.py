"""Other projects' checkpoint calls, on ppckpt's engine. Import the module for your project."""
