load("//bazel:layer.bzl", "layer")

layer(
    name = "serving",
    data = glob(["server/page/static/*"]),
    order = [
        "server",
        "llm",
        "startup",
        "generation",
        "retrieval",
        "tokenizer_view",
        "job_builder",
        "images",
        "reply",
        "grammar",
        "prompt",
        "dialects",
        "text",
        "limits",
    ],
    visibility = [
        "//cli:__pkg__",
        "//tests:__pkg__",
    ],
    deps = [
        "//hlo_tools",
        "//models",
        "//runtime",
    ],
)

exports_files(
    ["BUILD"],
    visibility = ["//tests:__pkg__"],
)
