"""The pass pipeline, and the passes that know no kernel."""
