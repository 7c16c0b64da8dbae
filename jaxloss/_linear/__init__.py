"""The sigmoid loss of a last layer whose logits are never held whole."""
