# This name is the Python package's: the root of a runfiles tree holds a folder `hloserve`.
workspace(name = "hloserve")

load("//bazel:python.bzl", "locked_python", "reference_torch")

# Bazel's built-in toolchains would download these three, for rules that Bazel has anyway.
[
    new_local_repository(
        name = name,
        build_file_content = "",
        path = "bazel/stand_ins/" + name,
    )
    for name in ("bazel_skylib", "rules_cc", "rules_python")
]

locked_python(
    name = "locked_python",
    lock = "//:requirements.lock",
)

register_toolchains("@locked_python//:toolchain")

# Installed only when a slow test is built.
reference_torch(
    name = "reference_torch",
    requirement = "torch==2.16.0",
)
