load("//tools/bazel:unity.bzl", "cc_unity_library")

PROTOS = [
    "client",
    "types",
]

# nanopb in place of libprotobuf, which cannot be hidden and clashes with an application's own.
genrule(
    name = "messages_gen",
    srcs = ["//proto:xrcm/v1/%s.proto" % name for name in PROTOS] + ["nanopb.options"],
    outs = ["xrcm/v1/%s.pb.%s" % (name, kind) for name in PROTOS for kind in ("c", "h")],
    cmd = "protoc -Iproto --nanopb_out=$(RULEDIR) " +
          "--nanopb_opt=--cpp-descriptors,--quiet,-f$(location nanopb.options) " +
          " ".join(["xrcm/v1/%s.proto" % name for name in PROTOS]),
)

cc_library(
    name = "messages",
    srcs = ["xrcm/v1/%s.pb.c" % name for name in PROTOS],
    hdrs = ["xrcm/v1/%s.pb.h" % name for name in PROTOS],
    # As Debian built nanopb.
    defines = ["PB_ENABLE_MALLOC"],
    includes = ["."],
    linkopts = ["-l:libprotobuf-nanopb.a"],
)

# gRPC's C core, without TLS. Debian's Abseil archives cannot go into a shared library, but its
# shared ones clash with no other Abseil, since they have a namespace of their own.
cc_library(
    name = "grpc_static",
    linkopts = ["-l:lib%s.a" % name for name in [
        "grpc_unsecure",
        "gpr",
        "upb",
        "address_sorting",
        "cares",
    ]] + [
        "-Wl,--as-needed",
        "-lz",
    ] + ["-labsl_" + name for name in [
        "bad_optional_access",
        "bad_variant_access",
        "base",
        "city",
        "cord",
        "cordz_info",
        "hash",
        "low_level_hash",
        "random_internal_pool_urbg",
        "random_internal_randen",
        "random_internal_randen_hwaes_impl",
        "random_internal_randen_slow",
        "random_internal_seed_material",
        "random_seed_gen_exception",
        "raw_hash_set",
        "raw_logging_internal",
        "spinlock_wait",
        "status",
        "statusor",
        "str_format_internal",
        "strings",
        "synchronization",
        "throw_delegate",
        "time",
        "time_zone",
    ]],
)

cc_unity_library(
    name = "implementation",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["*_test.cc"],
    ),
    copts = [
        "-fno-semantic-interposition",
        "-fomit-frame-pointer",
    ],
    deps = [
        ":messages",
        "//base",
        "//client:headers",
        "//proto:constants",
        "//verbs_core",
    ],
    alwayslink = True,
)

cc_binary(
    name = "libxrcm.so.0",
    # gold exports weak symbols of the standard library whatever the version script says.
    features = ["-supports_start_end_lib"],
    linkopts = [
        "-fuse-ld=bfd",
        "-Wl,-soname,libxrcm.so.0",
        "-Wl,--version-script,$(location exports.lds)",
        # gRPC's threads outlive the last domain, so dlclose must leave their code.
        "-Wl,-z,nodelete",
        "-Wl,-z,defs",
        "-Wl,--gc-sections",
        "-Wl,--wrap=pthread_create",
    ],
    linkshared = True,
    visibility = ["//client:__pkg__"],
    deps = [
        "exports.lds",
        ":implementation",
        ":grpc_static",
    ],
)

cc_test(
    name = "threads_test",
    size = "small",
    srcs = ["threads_test.cc"] + [part + suffix for part in [
        "events",
        "mailbox",
        "process",
        "worker",
    ] for suffix in (".cc", ".h")],
    linkopts = ["-Wl,--wrap=pthread_create"],
    tags = ["tsan"],
    deps = [
        "//client:headers",
        "//verbs_core",
        "@gtest",
    ],
)
