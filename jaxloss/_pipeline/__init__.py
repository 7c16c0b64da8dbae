"""Takes any formula from its arguments to a differentiable loss. Start at `loss.py`."""
