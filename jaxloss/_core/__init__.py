"""What the losses, the pipeline and the backends share. It imports from none of them."""
