"""The loop that joins the scheduler, the session and the sampler."""
