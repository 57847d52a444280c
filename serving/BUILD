py_library(
    name = "serving",
    srcs = glob(["**/*.py"]),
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
