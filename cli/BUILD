py_library(
    name = "cli",
    srcs = glob(["**/*.py"]),
    visibility = [
        "//:__pkg__",
        "//tests:__pkg__",
    ],
    deps = [
        "//hlo_tools",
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
