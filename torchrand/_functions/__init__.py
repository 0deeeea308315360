"""The public functions, each with its derivatives."""
