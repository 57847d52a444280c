py_library(
    name = "kernels",
    srcs = glob(["**/*.py"]),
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
