load("//bazel:layer.bzl", "layer")

layer(
    name = "runtime",
    order = [
        "engine",
        "speculation",
        "decoding",
        "sampling",
        "execution",
        "kv",
        "scheduling",
        "requests",
    ],
    visibility = [
        "//cli:__pkg__",
        "//serving:__pkg__",
        "//tests:__pkg__",
    ],
    deps = [
        "//hlo_tools",
        "//kernels",
    ],
)

exports_files(
    ["BUILD"],
    visibility = ["//tests:__pkg__"],
)
