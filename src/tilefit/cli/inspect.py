"""Show a module's kernels and budgets, why a kernel has its plan, or a page with the graph."""

from __future__ import annotations

import difflib
import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tilefit.artifact.contents import Contents, KernelReport
from tilefit.artifact.file import names_a_module
from tilefit.cli.compiling import add_compiler_flags, module_of, request_of
from tilefit.errors import Error, naming
from tilefit.files.atomic import make_folder, write_atomically
from tilefit.files.ledger import will_write
from tilefit.tools.faults import reproducing
from tilefit.wording import quote


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODULE", help="a .tfit module, or an ONNX or MLIR file")
    add("--json", action="store_true", help="print the report as JSON")
    add("--verify", action="store_true", help="say that the checksums are right")
    add("--kernel", metavar="NAME", help="say why this kernel has its plan")
    add("--reproducer", type=Path, metavar="FILE", help="write that kernel as a model of its own")
    add("--html", type=Path, metavar="FILE", help="write a page with the graph and the budgets")
    add("--extract", type=Path, metavar="DIR", help="write the .o, .spv, .ptx or .hsaco files")
    add_compiler_flags(parser)


def _named_kernel(contents: Contents, name: str) -> KernelReport:
    kernels = {kernel.name: kernel for kernel in contents.header.kernels}
    if name not in kernels:
        close = difflib.get_close_matches(name, kernels, n=1)
        hint = f"did you mean {close[0]}?" if close else "`tilefit inspect` lists them"
        raise Error(f"there is no kernel {quote(name)}; {hint}")
    return kernels[name]


def _draws_the_source(options: Namespace) -> bool:
    of_kernels = options.target, options.kernel, options.json, options.extract, options.limit
    return bool(options.html) and not any(of_kernels) and not names_a_module(options.model)


def _write_files(contents: Contents, kernel: KernelReport | None, options: Namespace) -> None:
    if options.extract:
        files = {options.extract / Path(name).name: code for name, code in contents.objects.items()}
        will_write(*files)
        make_folder(options.extract)
        for path, content in files.items():
            write_atomically(path, [content])
    if options.html:
        from tilefit.tools.report.page import module_page

        write_atomically(options.html, [module_page(contents, options.model.name).encode()])
    if kernel and options.reproducer:
        from tilefit.tools.kernel_model import kernel_model

        write_atomically(options.reproducer, [kernel_model(contents, kernel).encode()])


def execute(options: Namespace) -> int:
    if options.reproducer and not options.kernel:
        raise Error("--reproducer needs --kernel NAME; `tilefit inspect` lists the kernels")
    will_write(options.html, options.reproducer)
    if _draws_the_source(options):
        from tilefit.tools.report.page import source_page

        with reproducing(request := request_of(options)):
            page = source_page(request, options.model.name)
        write_atomically(options.html, [page.encode()])
        return 0
    contents = module_of(options)
    with naming(options.model):
        return _report(contents, options)


def _report(contents: Contents, options: Namespace) -> int:
    from tilefit.cli.inspect_kernel import choice_as_json, print_choice
    from tilefit.cli.inspect_module import as_json, print_summary

    kernel = None if options.kernel is None else _named_kernel(contents, options.kernel)
    _write_files(contents, kernel, options)
    if options.json:
        report = choice_as_json(contents, kernel) if kernel else as_json(contents)
        print(json.dumps(report, indent=2))
        return 0
    if kernel:
        print_choice(contents, kernel)
    else:
        print_summary(contents)
    if options.verify and names_a_module(options.model):
        print("\nThe checksums of header, code and weights are right.")
    return 0
