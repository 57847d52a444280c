load("//bazel:layer.bzl", "layer")

# One library for each instruction set; library.py picks one at load.
# CMakeLists.txt has the same flags.
INSTRUCTION_SETS = {
    "baseline": ["-msse4.2"],
    "avx2": [
        "-mavx2",
        "-mfma",
        "-mf16c",
    ],
    "avxvnni": [
        "-mavx2",
        "-mfma",
        "-mf16c",
        "-mavxvnni",
    ],
    "avx512": [
        "-mfma",
        "-mf16c",
        "-mavx512f",
        "-mavx512bw",
        "-mavx512dq",
        "-mavx512vl",
        "-mavx512vnni",
    ],
    "dotprod": ["-march=armv8.2-a+dotprod"],
}

BUILDS = {
    "@platforms//cpu:x86_64": [
        "baseline",
        "avx2",
        "avxvnni",
        "avx512",
    ],
    "@platforms//cpu:aarch64": [
        "baseline",
        "dotprod",
    ],
}

FLAGS = [
    "-O2",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wall",
    "-Wno-psabi",
    "-Wno-unknown-warning-option",
    "-Wno-maybe-uninitialized",
]

# These undo Bazel's defaults where they differ from CMake's.
AS_CMAKE = [
    "-std=gnu++20",
    "-DNDEBUG",
    "-fno-stack-protector",
    "-fomit-frame-pointer",
]

# `--define=without_avx512=1` leaves that set out, for a machine that cannot run it.
[
    config_setting(
        name = "without_" + build,
        define_values = {"without_" + build: "1"},
    )
    for build in INSTRUCTION_SETS
]

[
    cc_binary(
        name = "_{}.so".format(build),
        srcs = glob(["native/*"]),
        copts = AS_CMAKE + FLAGS + select({
            "@platforms//cpu:x86_64": instructions,
            "//conditions:default": [] if build == "baseline" else instructions,
        }),
        linkopts = ["-pthread"],
        linkshared = True,
        tags = ["manual"],  # so that `//...` builds it only through its filegroup
        target_compatible_with = [] if build == "baseline" else [cpu for cpu in BUILDS if build in BUILDS[cpu]],
        deps = ["@locked_python//:xla_ffi"],
    )
    for build, instructions in INSTRUCTION_SETS.items()
]

[
    filegroup(
        name = build,
        srcs = select({
            ":without_" + build: [],
            "//conditions:default": ["_{}.so".format(build)],
        }),
    )
    for build in INSTRUCTION_SETS
]

layer(
    name = "cpu",
    data = select(BUILDS),
    visibility = ["//kernels:__pkg__"],
    deps = ["//hlo_tools"],
)

exports_files(
    ["BUILD"],
    visibility = ["//tests:__pkg__"],
)
