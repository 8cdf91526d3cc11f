"""The Engine's parts. What happens to a gradient is in engine.py itself."""
