load("//tools/bazel:proto.bzl", "cc_messages")
load("//tools/bazel:unity.bzl", "cc_unity_library")

package(default_visibility = ["//daemon:__subpackages__"])

cc_messages(
    name = "records",
    src = "records.proto",
    imports = ["//proto:xrcm/v1/types.proto"],
    deps = ["//proto:types"],
)

cc_library(
    name = "rows",
    hdrs = [
        "rows.h",
        "types.h",
    ],
)

cc_unity_library(
    name = "core",
    srcs = [
        "admin.cc",
        "clients.cc",
        "connections.cc",
        "directory.cc",
        "explain.cc",
        "links.cc",
        "listing.cc",
        "listing.h",
        "lookups.cc",
        "node.cc",
        "persist.cc",
        "ping.cc",
        "ports.cc",
        "queues.cc",
        "receive_qps.cc",
        "releases.cc",
        "restore.cc",
        "rules.h",
        "senders.cc",
        "words.cc",
    ],
    hdrs = [
        "effects.h",
        "events.h",
        "node.h",
        "restore.h",
        "state.h",
        "words.h",
    ],
    deps = [
        ":records",
        ":rows",
        "//base",
        "//daemon/config:limits",
        "//proto:admin",
        "//proto:client",
        "//proto:constants",
        "//proto:peer",
        "//verbs_core:types",
        "@absl",
    ],
)
