"""A server inside the test's own process, and JSON of any shape to send it."""

import threading
from contextlib import contextmanager

import uvicorn
from hypothesis import strategies as st

from hloserve.serving.server.app import AppOptions, create_app
from tests.serving.processes import Endpoint, free_port, wait_until

WORDS = st.sampled_from(["type", "function", "name", "role", "user", "text", "json", "regex", ""])
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(-1e300, 1e300)
    | WORDS
    | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@contextmanager
def served_here(llm):
    """A server on a thread of this process, so that a test can reach into it."""
    local = Endpoint(free_port())
    app = create_app(llm, AppOptions(["tiny"], max_num_queued_reqs=8))
    server = uvicorn.Server(uvicorn.Config(app, port=local.port, log_config=None, ws="none"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    yield local
    server.should_exit = True
    thread.join()
