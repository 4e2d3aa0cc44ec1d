workspace(name = "xrcm")

load("//tools/bazel:pkg_config.bzl", "pkg_config")

# Every library is the system's or conda-forge's; tools/setup provides them.
[pkg_config(name = name, modules = modules) for name, modules in {
    "absl": ["absl_btree", "absl_flat_hash_map", "absl_flat_hash_set", "absl_str_format", "absl_strings"],
    "crypto": ["libcrypto"],
    "fabric": ["libfabric"],
    "grpc": ["grpc++", "protobuf"],
    "gtest": ["gtest_main", "gmock"],
    "ibverbs": ["libibverbs"],
    "json": ["nlohmann_json"],
    "microhttpd": ["libmicrohttpd"],
    "prometheus": ["prometheus-cpp-core"],
    "protobuf": ["protobuf"],
    "rdma": ["libibverbs", "librdmacm"],
    "sqlite": ["sqlite3"],
    "ssl": ["libssl"],
    "systemd": ["libsystemd"],
    "toml": ["tomlplusplus"],
    "zlib": ["zlib"],
}.items()]

# Bazel's built-in rules load these, and would otherwise download them.
[local_repository(name = name, path = "tools/bazel/stubs") for name in [
    "bazel_skylib",
    "remote_coverage_tools",
    "rules_cc",
    "rules_java",
    "rules_python",
]]
