"""The parts of `sweep_zoos.py`."""
