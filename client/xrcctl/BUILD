load("//tools/bazel:install.bzl", "installed")
load("//tools/bazel:proto.bzl", "cc_messages")

cc_messages(
    name = "reports",
    src = "reports.proto",
)

cc_binary(
    name = "xrcctl",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":reports",
        "//proto:admin_grpc",
        "//proto:constants",
        "//proto/names",
        "//verbs_core:types",
        "@absl",
        "@crypto",
    ],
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
