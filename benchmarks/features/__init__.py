"""Times each feature through each interface."""
