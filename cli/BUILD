load("//bazel:layer.bzl", "layer")

layer(
    name = "cli",
    visibility = [
        "//:__pkg__",
        "//tests:__pkg__",
    ],
    deps = [
        "//kernels",
        "//models",
        "//runtime",
        "//serving",
    ],
)

exports_files(
    ["main.py"],
    visibility = ["//:__pkg__"],
)
