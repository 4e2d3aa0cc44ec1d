load("//tools/bazel:install.bzl", "installed")
load("//tools/bazel:proto.bzl", "cc_messages")
load("//tools/bazel:unity.bzl", "cc_unity_library")

cc_messages(
    name = "reports",
    src = "reports.proto",
    imports = [
        "//proto:xrcm/v1/admin.proto",
        "//proto:xrcm/v1/types.proto",
    ],
    deps = ["//proto:admin"],
)

cc_unity_library(
    name = "program",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    # It waits for the daemon and the terminal, and -O2 is slow to compile.
    copts = ["-O1"],
    deps = [
        ":reports",
        "//base",
        "//base/proc",
        "//proto:admin_grpc",
        "//proto:constants",
        "@absl",
        "@crypto",
    ],
)

cc_binary(
    name = "xrcctl",
    visibility = ["//tests:__subpackages__"],
    deps = [":program"],
)

installed(
    name = "installed",
    files = {
        ":xrcctl": "bin/xrcctl",
        "xrcctl.1": "share/man/man1/",
        "xrcctl.bash": "share/bash-completion/completions/xrcctl",
    },
    visibility = [
        "//:__pkg__",
        "//tests:__subpackages__",
    ],
)
