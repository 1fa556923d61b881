"""How outside projects name and lay out their checkpoints, as data."""
