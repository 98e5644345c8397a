"""What compiled code asks Dynamo while it runs."""

from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
