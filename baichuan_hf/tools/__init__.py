"""The command line and what it needs. The model never imports this package."""
