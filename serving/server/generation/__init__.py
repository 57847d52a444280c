"""From a request of any protocol to its jobs, and from their replies to its response."""
