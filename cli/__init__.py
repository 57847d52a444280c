"""The `hloserve` command."""
