load("//tools/bazel:unity.bzl", "cc_unity_library")

package(default_visibility = ["//daemon:__subpackages__"])

cc_unity_library(
    name = "device",
    srcs = [
        "device_domain.cc",
        "executor.cc",
        "fabric_watch.cc",
        "inspector.cc",
        "last_wqe_waits.cc",
        "parked.cc",
        "port_monitor.cc",
        "probes.cc",
        "route_cache.cc",
        "verbs_convert.cc",
        "verbs_convert.h",
    ],
    hdrs = [
        "device_domain.h",
        "executor.h",
        "fabric_watch.h",
        "inspector.h",
        "last_wqe_waits.h",
        "parked.h",
        "port_monitor.h",
        "probes.h",
        "route_cache.h",
    ],
    deps = [
        "//daemon/core",
        "//daemon/system",
        "//proto:counter_file",
        "//verbs_core",
        "//verbs_core:port",
        "//verbs_core:port_counters",
        "//verbs_core:probe",
        "//verbs_core:route",
        "@absl",
    ],
)

cc_test(
    name = "route_cache_test",
    size = "small",
    srcs = ["route_cache_test.cc"],
    deps = [
        ":device",
        "@gtest",
    ],
)
