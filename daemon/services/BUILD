load("//tools/bazel:unity.bzl", "cc_unity_library")

package(default_visibility = ["//daemon:__subpackages__"])

cc_unity_library(
    name = "services",
    srcs = [
        "attach_stream.cc",
        "attach_stream.h",
        "buffer_quota.cc",
        "buffer_quota.h",
        "callers.cc",
        "callers.h",
        "certificate.cc",
        "certificate_names.cc",
        "fair_scheduler.cc",
        "fair_scheduler.h",
        "grpc_setup.cc",
        "handover.cc",
        "health.cc",
        "health.h",
        "local_server.cc",
        "peer_listener.cc",
        "peer_listener.h",
        "peer_stream.h",
        "peer_streams.cc",
        "peer_tls.cc",
        "peer_tls.h",
        "respeller.h",
        "sockets.cc",
        "status.h",
    ],
    hdrs = [
        "certificate.h",
        "certificate_names.h",
        "handover.h",
        "servers.h",
        "sockets.h",
    ],
    # Thin glue made of heavy templates, which -O2 is slow to compile.
    copts = ["-O1"],
    # Its pkg-config file does not exist.
    linkopts = ["-lgrpc++_reflection"],
    deps = [
        "//base:node_names",
        "//base/proc",
        "//daemon/config",
        "//daemon/core",
        "//daemon/metrics",
        "//daemon/system",
        "//proto:admin_grpc",
        "//proto:client_grpc",
        "//proto:constants",
        "//proto:peer_grpc",
        "//verbs_core:path",
        "@crypto",
        "@ssl",
    ],
)
