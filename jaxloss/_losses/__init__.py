"""The public losses: signature, documentation, argument checks and one call down."""
