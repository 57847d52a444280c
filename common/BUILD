load("//bazel:layer.bzl", "layer")

layer(
    name = "common",
    visibility = [
        "//cli:__pkg__",
        "//hlo_tools:__pkg__",
        "//kernels:__pkg__",
        "//kernels/cpu:__pkg__",
        "//models:__pkg__",
        "//runtime:__pkg__",
        "//serving:__pkg__",
        "//tests:__pkg__",
    ],
    deps = ["//:package"],
)
