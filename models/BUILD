py_library(
    name = "models",
    srcs = glob(["**/*.py"]),
    visibility = [
        "//cli:__pkg__",
        "//serving:__pkg__",
        "//tests:__pkg__",
    ],
    deps = ["//hlo_tools"],
)
