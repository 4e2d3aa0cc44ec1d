load("//tools/bazel:install.bzl", "installed")

package(default_visibility = [
    "//client:__subpackages__",
    "//tests:__subpackages__",
])

filegroup(
    name = "header_files",
    srcs = glob(["include/xrcm/*.h"]),
)

cc_library(
    name = "headers",
    hdrs = [":header_files"],
    includes = ["include"],
    deps = [
        "//base:result",
        "@ibverbs",
    ],
)

# The layout that the daemon reads. It needs neither libibverbs nor the library.
cc_library(
    name = "counters_header",
    hdrs = ["include/xrcm/counters.h"],
    includes = ["include"],
    visibility = [
        "//proto:__pkg__",
        "//provider:__subpackages__",
    ],
)

# What programs depend on: the public headers and the shared library.
cc_library(
    name = "xrcm",
    srcs = ["//client/lib:libxrcm.so.0"],
    # For a program in bin/ or libexec/, and for a plug-in below lib/.
    linkopts = ["-Wl,-rpath,$$ORIGIN/../lib:$$ORIGIN/.."],
    visibility = [
        "//bench:__pkg__",
        "//client:__subpackages__",
        "//provider:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [":headers"],
)

installed(
    name = "installed",
    files = {
        ":header_files": "include/xrcm/",
        "//client/lib:libxrcm.so.0": "lib/",
        "//base:include/xrcm/result.h": "include/xrcm/",
    },
    links = {"lib/libxrcm.so": "libxrcm.so.0"},
    visibility = [
        "//:__pkg__",
        "//tests:__pkg__",
    ],
)
