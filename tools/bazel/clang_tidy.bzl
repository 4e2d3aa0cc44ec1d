"""clang-tidy as a build action for each target, so that Bazel caches the results.

A target's sources are read as one unit, since most of the time goes to the headers that they share.
"""

def _flags(context):
    return (["-D" + name for name in context.defines.to_list() + context.local_defines.to_list()] +
            ["-I" + path for path in context.includes.to_list()] +
            ["-iquote" + path for path in context.quote_includes.to_list()] +
            ["-isystem" + path for path in context.system_includes.to_list()])

def _check(target, ctx, files, extension, standard):
    sources = [file for file in files if file.is_source and file.extension == extension]
    if not sources:
        return []
    context = target[CcInfo].compilation_context
    copts = [flag for flag in getattr(ctx.rule.attr, "copts", []) if flag.startswith("-D")]
    unit = ctx.actions.declare_file("%s.tidy.%s" % (ctx.label.name, extension))
    ctx.actions.write(unit, "".join(['#include "%s"\n' % source.path for source in sources]))
    stamp = ctx.actions.declare_file(unit.basename + ".log")
    ctx.actions.run_shell(
        inputs = depset([ctx.file._config, unit] + files, transitive = [context.headers]),
        outputs = [stamp],
        # Huge pages make its walks of the syntax tree quicker.
        command = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1 " +
                  'clang-tidy-19 --quiet "$@" >{0} 2>&1 || {{ cat {0}; exit 1; }}'.format(stamp.path),
        arguments = ["--config-file=" + ctx.file._config.path, unit.path, "--", standard] +
                    _flags(context) + copts,
        use_default_shell_env = True,
        mnemonic = "ClangTidy",
        progress_message = "clang-tidy %s" % ctx.label,
    )
    return [stamp]

def _impl(target, ctx):
    if CcInfo not in target or not hasattr(ctx.rule.files, "srcs"):
        return []
    files = ctx.rule.files.srcs + getattr(ctx.rule.files, "textual_hdrs", [])
    stamps = (_check(target, ctx, files, "cc", "-std=c++20") +
              _check(target, ctx, files, "c", "-std=gnu11"))
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _impl,
    attrs = {"_config": attr.label(default = "//:.clang-tidy", allow_single_file = True)},
)
