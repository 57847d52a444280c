py_binary(
    name = "hloserve",
    srcs = ["//cli:main.py"],
    main = "//cli:main.py",
    deps = ["//cli"],
)

# The `hloserve` package itself. Its exports are lazy, so it depends on no layer.
py_library(
    name = "package",
    srcs = [":init"],
    visibility = ["//common:__pkg__"],
)

genrule(
    name = "init",
    srcs = ["src/hloserve/__init__.py"],
    outs = ["__init__.py"],
    cmd = "cp $< $@",
)

# What tests read outside the layers. They import `examples` and `tests` from the root.
py_library(
    name = "repository",
    testonly = True,
    data = [
        "CMakeLists.txt",
        "Makefile",
        "WORKSPACE",
        "pyproject.toml",
        "requirements.lock",
    ] + glob(
        [
            "*.md",
            "benchmarks/**",
            "docs/**",
            "examples/**",
        ],
        exclude = ["**/__pycache__/**"],
    ),
    imports = ["."],
    visibility = ["//tests:__pkg__"],
)
