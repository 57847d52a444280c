load("//bazel:pytest.bzl", "pytest_targets")

py_library(
    name = "suite",
    testonly = True,
    srcs = glob(["**/*.py"]),
    data = [
        "//kernels/cpu:BUILD",
        "//models:BUILD",
        "//runtime:BUILD",
        "//serving:BUILD",
    ] + glob(
        ["**"],
        exclude = [
            "**/*.py",
            "**/__pycache__/**",
        ],
    ),
    deps = [
        "//:repository",
        "//cli",
    ],
)

# A pair of targets for each folder, such as :runtime_test and :runtime_test_slow, since a folder's
# tests share fixtures. A test file outside any folder has a pair of its own.
[
    pytest_targets(
        name = entry.removeprefix("test_").removesuffix(".py") + "_test",
        paths = ["tests/" + entry],
        deps = [":suite"],
    )
    for entry in {path.split("/")[0]: None for path in glob(["**/test_*.py"])}
]
