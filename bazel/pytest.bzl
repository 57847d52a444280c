"""Test targets that run pytest."""

# What a download of a model may need to know about the network.
_NETWORK = [
    "HF_ENDPOINT",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
    "HTTPS_PROXY",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
]

def pytest_targets(name, paths, deps):
    """Declares `name` for the quick tests under `paths`, and `name_slow` for the others."""
    common = {
        "main": "//bazel:run_pytest.py",
        "srcs": ["//bazel:run_pytest.py"],
    }
    native.py_test(
        name = name,
        size = "large",
        args = ["-m", "'not slow'"] + paths,
        deps = deps,
        **common
    )
    native.py_test(
        name = name + "_slow",
        size = "enormous",
        args = ["-m", "slow"] + paths,
        env_inherit = _NETWORK,
        tags = ["requires-network", "slow"],
        deps = deps + ["@reference_torch"],
        **common
    )
