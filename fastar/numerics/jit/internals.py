"""All imports of Numba's private API. Check them for each new release of Numba."""

# ruff: noqa: F401

from llvmlite.binding.ffi import _lib_fn_wrapper as LlvmFunction
from numba.core import caching, ccallback, cgutils, event, ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, run_frontend
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.dispatcher import Dispatcher
from numba.core.errors import UnsupportedBytecodeError
from numba.core.ir_utils import build_definitions, get_definition, guard
from numba.core.lowering import Lower
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numba.core.targetconfig import ConfigStack
from numba.core.typeconv import Conversion
from numba.core.typed_passes import NativeLowering, NopythonRewrites
from numba.core.typing.collections import NamedTupleAttribute
from numba.core.typing.templates import (
    AbstractTemplate,
    Signature,
    builtin_registry,
    infer_global,
)
from numba.core.typing.templates import _OverloadFunctionTemplate as OverloadTemplate
from numba.core.untyped_passes import InlineClosureLikes
from numba.experimental.jitclass.base import JitClassType
from numba.np.ufunc import parallel as threading_layer
from numba.np.ufunc.dufunc import DUFunc
