"""What a call means: frozen descriptions, shape rules and error messages. No array library."""
