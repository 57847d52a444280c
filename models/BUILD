load("//bazel:layer.bzl", "layer")

layer(
    name = "models",
    order = [
        "resolve",
        "exporting | eager",
        "checkpoints",
        "towers",
        "encoders",
        "architectures",
        "layers",
        "ops",
        "marks",
        "batch | caches",
        "flax_nnx",
    ],
    visibility = [
        "//cli:__pkg__",
        "//serving:__pkg__",
        "//tests:__pkg__",
    ],
    deps = ["//hlo_tools"],
)

exports_files(
    ["BUILD"],
    visibility = ["//tests:__pkg__"],
)
