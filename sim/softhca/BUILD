load("//tools/bazel:install.bzl", "installed")

package(default_visibility = [
    "//sim:__subpackages__",
    "//tests:__subpackages__",
])

COMMON = glob(["common/*"])

# The broker, and the calls that steer it.
cc_library(
    name = "control",
    srcs = COMMON + glob(["broker/*"]) + ["control.cc"],
    hdrs = ["control.h"],
    linkopts = ["-pthread"],
)

installed(
    name = "installed",
    visibility = [
        "//:__pkg__",
        "//sim:__subpackages__",
        "//tests:__subpackages__",
    ],
)
