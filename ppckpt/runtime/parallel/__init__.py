"""What ppckpt knows of each of Paddle's parallel engines. `placing` puts it together."""
