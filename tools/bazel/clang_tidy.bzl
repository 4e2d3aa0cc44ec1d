"""clang-tidy as a build action for each source file, so that Bazel caches the results."""

def _flags(context):
    return (["-D" + name for name in context.defines.to_list() + context.local_defines.to_list()] +
            ["-I" + path for path in context.includes.to_list()] +
            ["-iquote" + path for path in context.quote_includes.to_list()] +
            ["-isystem" + path for path in context.system_includes.to_list()])

def _impl(target, ctx):
    if CcInfo not in target or not hasattr(ctx.rule.files, "srcs"):
        return []
    context = target[CcInfo].compilation_context
    copts = [flag for flag in getattr(ctx.rule.attr, "copts", []) if flag.startswith("-D")]
    stamps = []
    for source in ctx.rule.files.srcs:
        if not source.is_source or source.extension not in ("c", "cc"):
            continue
        stamp = ctx.actions.declare_file("%s.%s.tidy" % (ctx.label.name, source.basename))
        standard = "-std=c++20" if source.extension == "cc" else "-std=gnu11"
        ctx.actions.run_shell(
            inputs = depset([ctx.file._config] + ctx.rule.files.srcs, transitive = [context.headers]),
            outputs = [stamp],
            command = 'clang-tidy-19 --quiet "$@" >{0} 2>&1 || {{ cat {0}; exit 1; }}'.format(stamp.path),
            arguments = ["--config-file=" + ctx.file._config.path, source.path, "--", standard] +
                        _flags(context) + copts,
            use_default_shell_env = True,
            mnemonic = "ClangTidy",
            progress_message = "clang-tidy " + source.short_path,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _impl,
    attrs = {"_config": attr.label(default = "//:.clang-tidy", allow_single_file = True)},
)
