"""From an image in a message to tiles in a prompt."""
