"""The last layer on Hopper's tensor cores. No kernel here writes a logit to memory."""
