"""Turning a module into machine code for this CPU, with llvmlite."""

import functools
import sys
import weakref
from typing import NamedTuple

import llvmlite.binding as llvm

from tapelib.native.llvm import symbols
from tapelib.native.llvm.module import Module
from tapelib.plumbing import forking

# Every call into LLVM holds this lock.
forking.HELD_FOR_FORK.append(llvm.ffi.lib._lock)


class Processor(NamedTuple):
    name: str
    features: frozenset[str]

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def fuses_multiply_add(self) -> bool:
        return "fma" in self.features or not llvm.get_process_triple().startswith("x86")


@functools.cache
def processor() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    return Processor(llvm.get_host_cpu_name(), features)


def new_module() -> Module:
    return Module(processor().vector_bytes)


class MachineCode:
    """A compiled module. Its memory is released with this object."""

    def __init__(self, module: Module) -> None:
        cpu = processor()
        # A virtual machine may hide features that a CPU of this name has.
        flags = [f"{'+' if f in cpu.features else '-'}{f}" for f in llvm.get_host_cpu_features()]
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(cpu.name, ",".join(flags), opt=2, jit=True)
        # A context keeps every constant that it has seen, so each module has its own.
        context = llvm.create_context()
        parsed = llvm.parse_assembly(str(module), context)
        parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
        parsed.verify()
        # llvmlite never frees 1.5 kB of a builder, but a used one holds pointers to freed memory.
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
        _passes().run(parsed, builder)
        self._engine = llvm.create_mcjit_compiler(parsed, machine)
        # In a cycle, the garbage collector could otherwise free the context under the engine.
        weakref.finalize(self, _release, self._engine, context).atexit = False
        # On Windows, LLVM calls this from any function that has more than a page of stack.
        for name in [*sorted(module.imports), *["__chkstk"] * (sys.platform == "win32")]:
            symbols.resolve(name)
        self._engine.finalize_object()
        self._kept = module.kept

    def address(self, exported: str) -> int:
        return int(self._engine.get_function_address(exported))


def _release(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    engine.close()
    context.close()


# llvmlite never frees a pass manager, so there is one. Its lock keeps the runs apart.
@functools.cache
def _passes() -> llvm.ModulePassManager:
    """The loops come fused and vectorised, so LLVM's full pipeline would only take longer."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    return passes
