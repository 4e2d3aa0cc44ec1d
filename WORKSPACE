workspace(name = "xrcm")

load("//tools/bazel:pkg_config.bzl", "pkg_config")

# Every library comes from Debian 12; tools/setup installs them.
[pkg_config(name = name, modules = modules) for name, modules in {
    "absl": ["absl_btree", "absl_flat_hash_map", "absl_flat_hash_set", "absl_str_format", "absl_strings"],
    "crypto": ["libcrypto"],
    "fabric": ["libfabric"],
    "grpc": ["grpc++", "protobuf"],
    "gtest": ["gtest_main", "gmock"],
    "ibverbs": ["libibverbs"],
    "json": ["nlohmann_json"],
    "nghttp2": ["libnghttp2"],
    "prometheus": ["prometheus-cpp-pull"],
    "protobuf": ["protobuf"],
    "rdma": ["libibverbs", "librdmacm"],
    "spdlog": ["spdlog"],
    "sqlite": ["sqlite3"],
    "ssl": ["libssl"],
    "systemd": ["libsystemd"],
    "toml": ["tomlplusplus"],
    "zlib": ["zlib"],
}.items()]

# Bazel's built-in rules load these, and would otherwise download them.
[local_repository(name = name, path = "tools/bazel/stubs") for name in [
    "remote_coverage_tools",
    "rules_cc",
    "rules_java",
]]
