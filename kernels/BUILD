load("//bazel:layer.bzl", "layer")

layer(
    name = "kernels",
    visibility = [
        "//cli:__pkg__",
        "//runtime:__pkg__",
        "//tests:__pkg__",
    ],
    deps = [
        "//hlo_tools",
        "//kernels/cpu",
    ],
)
