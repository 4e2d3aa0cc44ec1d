load("//tools/bazel:install.bzl", "installed")

package(default_visibility = [
    "//client:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "headers",
    hdrs = glob(["include/xrcm/*.h"]),
    includes = ["include"],
    deps = [
        "//verbs_core:result",
        "@ibverbs",
    ],
)

# What programs depend on: the public headers and the shared library.
cc_library(
    name = "xrcm",
    deps = [":headers"],
)

installed(
    name = "installed",
    visibility = ["//:__pkg__"],
)
