load("//tools/bazel:install.bzl", "installed")
load("//tools/bazel:proto.bzl", "cc_messages", "cc_services")

package(default_visibility = [
    "//bench:__pkg__",
    "//client:__subpackages__",
    "//daemon:__subpackages__",
    "//tests:__subpackages__",
    "//xrcctl:__pkg__",
])

TYPES = "xrcm/v1/types.proto"

exports_files(glob(["xrcm/v1/*.proto"]))

filegroup(
    name = "sources",
    srcs = glob(["xrcm/v1/*.proto"]),
)

cc_messages(
    name = "types",
    src = TYPES,
)

[(
    cc_messages(
        name = service,
        src = "xrcm/v1/%s.proto" % service,
        imports = [TYPES],
        deps = [":types"],
    ),
    cc_services(
        name = service + "_grpc",
        src = "xrcm/v1/%s.proto" % service,
        imports = [TYPES],
        deps = [":" + service],
    ),
) for service in ("admin", "client", "peer")]

cc_library(
    name = "constants",
    hdrs = ["constants.h"],
)

cc_library(
    name = "counter_file",
    hdrs = ["counter_file.h"],
    deps = ["//client:counters_header"],
)

cc_library(
    name = "counter_reader",
    srcs = ["counter_reader.cc"],
    hdrs = ["counter_reader.h"],
    deps = [":counter_file"],
)

installed(
    name = "installed",
    files = {":sources": "share/xrcm/proto/xrcm/v1/"},
    visibility = ["//:__pkg__"],
)
