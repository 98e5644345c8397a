"""Inductor, and the parts of AOTAutograd and FX that it works with."""

from torch._decomp.decompositions_for_rng import extra_random_decomps
from torch._functorch import config as autograd_config
from torch._guards import TracingContext
from torch._inductor import config, inductor_prims, lowering
from torch._inductor.codegen.common import (
    DeviceOpOverrides,
    register_backend_for_device,
    register_device_op_overrides,
)
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, SubgraphPythonWrapperCodegen
from torch._inductor.custom_graph_pass import (
    CustomGraphModulePass,
    CustomGraphPass,
    get_hash_for_files,
)
from torch._inductor.decomposition import fast_random_decomps, select_decomp_table
from torch._inductor.ir import Subgraph
from torch._inductor.scheduler import BaseScheduling, Scheduler
from torch._inductor.utils import IndentedBuffer, Placeholder, ValueWithLineMap
from torch._inductor.virtualized import V
from torch.fx.graph import _BoxedCodeGen
from torch.fx.graph_module import _format_import_block
