package(default_visibility = ["//:product_and_tests"])

cc_library(
    name = "proc",
    srcs = ["process_facts.cc"],
    hdrs = ["process_facts.h"],
)

cc_test(
    name = "process_facts_test",
    size = "small",
    srcs = ["process_facts_test.cc"],
    deps = [
        ":proc",
        "@gtest",
    ],
)
