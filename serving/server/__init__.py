"""The HTTP server, with a folder for each wire protocol."""
