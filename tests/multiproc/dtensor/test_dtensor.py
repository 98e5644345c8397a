"""DTensor's strategies for the fused operators, and random operators on DTensors."""

import copy
import itertools

import pytest
import torch
from ops.fused.cases import attention, case, fixed, leaf, small_cases, triangle
from programs import run_python
from torch.distributed import tensor as dtensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor._op_schema import OpSchema
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu
from multiproc.harness import run_ranks
from torch_npu.distributed.dtensor._rules import rules

aten = torch.ops.aten
R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)


class Recorder(TorchDispatchMode):
    """Keeps the calls on plain tensors, and so those that DTensor makes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.calls.append((op, args))
        return op(*args, **kwargs or {})

    def collectives(self):
        spaces = "c10d", "_c10d_functional", "_dtensor"
        names = [op._opname for op, _ in self.calls if op.namespace in spaces]
        return [name for name in names if name != "wait_tensor" and "wrap" not in name]


def spread(tensor, mesh, placements):
    """Unlike `distribute_tensor`, gives the ranks unequal parts of a partial sum."""
    sharded = [R if each.is_partial() else each for each in placements]
    local = dtensor.distribute_tensor(tensor.detach(), mesh, sharded, src_data_rank=None).to_local()
    for dim, placement in enumerate(placements):
        if placement.is_partial():
            local = local * (2 if mesh.get_local_rank(dim) == 0 else -1 / (mesh.size(dim) - 1))
    whole = DTensor.from_local(
        local, mesh, placements, shape=tensor.shape, stride=tensor.contiguous().stride()
    )
    return whole.requires_grad_(tensor.requires_grad)


def assert_same(found, expected):
    torch.testing.assert_close(tree_map_only(DTensor, DTensor.full_tensor, found), expected)


def tensors_in(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def kernel_calls(n):
    """What the cases and their backward passes ask of the operators that have a strategy."""
    cases = [*small_cases(n).values(), attention("BSND", n, n, n, 3, 5, keep_prob=0.5)]
    with Recorder() as recorder:
        for each in cases:
            call = each.to("npu", torch.float64)
            torch.autograd.grad(call.run()[0].sum(), call.leaves(), allow_unused=True)
    calls = [(op, args) for op, args in recorder.calls if op in rules]
    shapes = [(n,), (n, n), (n, 1, n, n)], [(n,), (n, n), (n, n, n)]
    for left, right in itertools.product(*shapes):
        factors = fixed(*left).double().npu(), fixed(*right).double().npu()
        calls.append((aten.matmul.default, factors))
        calls.append((aten.matmul_backward.default, (torch.matmul(*factors), *factors, [True] * 2)))
    assert {op for op, _ in calls} == set(rules)
    described = tree_map_only(torch.Tensor, lambda x: x.shape, calls)
    return dict(zip(map(str, described), calls, strict=True)).values()


def offered(op, args, mesh):
    """Everything that the registered strategy offers, as the inputs' and results' placements."""
    propagator = DTensor._op_dispatcher.sharding_propagator
    specs = tree_map_only(torch.Tensor, lambda x: spread(x, mesh, [R] * mesh.ndim)._spec, args)
    schema = OpSchema(op, specs, {}, propagator.op_to_schema_info[op])
    for choice in propagator.op_strategy_funcs[op](
        propagator._wrap_with_op_strategy(schema)
    ).strategies:
        results = choice.output_specs
        results = results if isinstance(results, tuple) else [results]
        yield (
            [each.placements for each in choice.input_specs],
            [each.placements for each in results],
        )


def gradients(results, inputs, weights):
    pairs = [pair for pair in zip(results, weights, strict=True) if pair[0].requires_grad]
    outputs, grads = zip(*pairs, strict=True)
    leaves = [each for each in inputs if each.requires_grad]
    return torch.autograd.grad(outputs, leaves, grads, allow_unused=True)


def check_every_placement(op, args, mesh):
    is_forward = op.namespace == "npu" and not op._opname.endswith(("_backward", "_grad"))
    args = tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(is_forward and x.requires_grad), args
    )
    expected = tensors_in(op(*args))
    has_gradient = expected[0].requires_grad
    weights = [torch.randn(each.shape, dtype=torch.float64).npu() for each in expected]
    expected_grads = has_gradient and gradients(expected, tensors_in(args), weights)

    for inputs, outputs in offered(op, args, mesh):
        each_input = iter(inputs)
        sharded = tree_map_only(torch.Tensor, lambda x: spread(x, mesh, next(each_input)), args)  # noqa: B023
        upstream = [
            spread(weight, mesh, [R if each.is_partial() else each for each in placements])
            for weight, placements in zip(weights, outputs, strict=True)
        ]
        try:
            # Otherwise matmul is taken apart before DTensor sees it.
            with Recorder() as recorder, torch.inference_mode(op is aten.matmul.default):
                results = tensors_in(op(*sharded))
                grads = has_gradient and gradients(results, tensors_in(sharded), upstream)
            assert recorder.collectives() == []
            assert [each.placements for each in results] == outputs
            assert_same((results, grads), (expected, expected_grads))
        except Exception as error:
            shapes = [list(each.shape) for each in tensors_in(args)]
            raise AssertionError(f"{op} of {shapes} placed as {inputs}") from error


@pytest.mark.parametrize(
    ("shape", "n"),
    [
        pytest.param((2,), 2, id="even"),
        pytest.param((2,), 3, id="uneven"),
        pytest.param((4,), 5, id="empty shard", marks=pytest.mark.long),
        pytest.param((2, 2), 4, id="2d even", marks=pytest.mark.long),
        pytest.param((2, 2), 5, id="2d uneven", marks=pytest.mark.long),
    ],
)
def test_every_offered_placement_is_right_and_needs_no_collective(shape, n):
    def body(me):
        mesh = init_device_mesh("npu", shape)
        for op, args in kernel_calls(n):
            check_every_placement(op, args, mesh)

    run_ranks(body, torch.Size(shape).numel())


def check_call(call, mesh, inputs, output, collectives):
    """`inputs` are the placements of the first tensors, and the others are replicated."""
    whole = call.to("npu", torch.float64)
    each_input = itertools.chain(inputs, itertools.repeat(R))
    sharded = whole.map(lambda x: spread(x, mesh, [next(each_input)]))
    outcomes = []
    for each in whole, sharded:
        torch.manual_seed(0)
        with Recorder() as recorder:
            result = each.run()[0]
        grads = torch.autograd.grad(result.sin().sum(), each.leaves(), allow_unused=True)
        outcomes.append((result, grads))
    found = result.placements, recorder.collectives()
    assert found == ((output,), collectives), (call.op, inputs, found)
    assert_same(*reversed(outcomes))
    with torch.inference_mode():
        torch.manual_seed(0)
        again = sharded.run()[0]
    assert again.placements == (output,), call.op
    assert_same(again, outcomes[0][0])


def test_the_placements_of_parallel_models_are_kept():
    def body(me):
        mesh = init_device_mesh("npu", (2,))
        cases = small_cases(3)
        dtensor.rand(1, device_mesh=mesh)  # The first draw compares the ranks' generators.
        causal = {"atten_mask": triangle(), "sparse_mode": 2}
        interleaved = _StridedShard(0, split_factor=2)
        for call, inputs, output, *collectives in [
            (cases["rms_norm"], [S1], S1),
            (cases["rms_norm"], [S2], R, "all_gather_into_tensor"),
            (case("rms_norm", leaf(8, 4), leaf(4)), [interleaved], interleaved),
            (cases["add_rms_norm"], [S1, S1], S1),
            (cases["rotary"], [S1], S1),
            (cases["rotary learnt"], [S2], S2),
            (cases["swiglu"], [S1], S1),
            (cases["fast_gelu"], [S1], S1),
            (cases["cross_entropy none"], [S0, S0], S0),
            (cases["cross_entropy sum"], [S0, S0], P),
            (cases["cross_entropy"], [S0, S0], P, "all_reduce"),
            (cases["permute"], [S1], S1),
            (cases["unpermute"], [P], P),
            (cases["grouped counts"], [R, S2, S1], S1),
            (cases["grouped"], [S1, S1], P),
            (cases["grouped lists joined"], [R, R, R, S1, S1, S1], S1),
            (cases["grouped lists joined"], [S1, S1, S1, S0, S0, S0], P),
            (case("grouped_matmul", [leaf(3, 2)], [leaf(2, 2)]), [S0], S0),
            (cases["contraction"], [R, S1], S2),
            (cases["attention"], [S1] * 3, S1),
            (cases["attention v3"], [S0] * 3, S0),
            (cases["attention causal"], [S2] * 3, S2),
            (cases["attention one key head"], [S2], S2),
            (cases["attention by token"], [S1] * 3, S1),
            (attention("BSND", 2, 4, 2, 3, 3, keep_prob=0.5, **causal), [S2] * 3, S2),
            (cases["attention odd key heads"], [S2, R, R], R, "all_gather_into_tensor"),
        ]:
            check_call(call, mesh, inputs, output, collectives)

    run_ranks(body, 2)


def test_aten_operators_that_ascend_code_shards():
    def body(me):
        mesh = init_device_mesh("npu", (2,))
        torch.manual_seed(0)
        functions = [
            lambda x, y: torch.isclose(x, y, atol=0.2),
            lambda x, y: (x / (y > 0.5)).isfinite(),
            lambda x, y: functional.kl_div(x, y, reduction="none"),
            lambda x, y: functional.kl_div(x, y, reduction="sum", log_target=True),
            lambda x, y: x.repeat_interleave(2, 2),
            lambda x, y: x @ y.mT,
        ]
        for size, function in itertools.product((2, 3), functions):
            whole = [torch.rand(size, size, 2).npu() for _ in range(2)]
            for inference in False, True:
                with torch.inference_mode(inference):
                    sharded = [spread(each, mesh, [S0]) for each in whole]
                    with Recorder() as recorder:
                        result = function(*sharded)
                    assert recorder.collectives() == []
                    assert_same(result, function(*whole))
        for size, dim in (2, 0), (2, None), (3, 1):
            x, repeats = torch.rand(size, 2).npu(), torch.arange(4 if dim is None else 2).npu()
            for count, sharded in (2, 2), (repeats, spread(repeats, mesh, [S0])):
                found = spread(x, mesh, [S0]).repeat_interleave(sharded, dim)
                assert_same(found, x.repeat_interleave(count, dim))

    run_ranks(body, 2)


@pytest.mark.long
def test_a_compiled_function_of_dtensors_follows_eager_mode():
    def block(x, gamma):
        x = torch_npu.npu_rms_norm(x, gamma)[0]
        return torch_npu.npu_swiglu(torch_npu.npu_fusion_attention(x, x, x, 2, "BSND")[0])

    def body(me):
        mesh = init_device_mesh("npu", (2,))
        torch.manual_seed(0)
        whole = [each.detach().npu().requires_grad_() for each in (leaf(1, 3, 2, 4), leaf(4))]
        sharded = spread(whole[0], mesh, [S2]), spread(whole[1], mesh, [R])
        found = torch.compile(block, backend="aot_eager", fullgraph=True)(*sharded)
        assert found.placements == (S2,)
        outcomes = (found, sharded), (block(*whole), whole)
        assert_same(*[(y, torch.autograd.grad(y.square().sum(), x)) for y, x in outcomes])

    run_ranks(body, 2)


def test_fused_adamw_under_fsdp2_follows_adamw_on_the_cpu():
    def body(me):
        torch.manual_seed(0)
        plain, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
        sharded = fully_shard(copy.deepcopy(plain).npu())
        fused = torch_npu.optim.NpuFusedAdamW(sharded.parameters(), lr=0.1)
        unfused = torch.optim.AdamW(plain.parameters(), lr=0.1)
        for _ in range(3):
            sharded(x[me.rank].npu()).square().mean().backward()
            plain(x).square().mean().backward()
            norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            assert_same(fused.clip_grad_norm_fused_(0.1), norm.npu())
            for optimizer in fused, unfused:
                optimizer.step()
                optimizer.zero_grad()
        assert_same(sharded.state_dict(), plain.npu().state_dict())

    run_ranks(body, 2)


def test_random_operators_give_shards_their_own_numbers_and_replicas_the_same():
    draws = {
        "rand": lambda x: dtensor.rand(x.shape, device_mesh=x.device_mesh, placements=x.placements),
        "randn_like": torch.randn_like,
        "randint_like": lambda x: torch.randint_like(x, 100),
        "uniform_": torch.Tensor.uniform_,
        "kaiming": torch.nn.init.kaiming_normal_,
        "trunc_normal": lambda x: torch.nn.init.trunc_normal_(x, a=-0.5, b=0.5),
        "narrow trunc_normal": lambda x: torch.nn.init.trunc_normal_(x, a=1, b=3),
        "own generator": lambda x: x.normal_(
            generator=torch.Generator("npu").manual_seed(x.numel())
        ),
        "bernoulli": lambda x: torch.bernoulli(x / 2),
        "dropout": functional.dropout,
        "exponential_": torch.Tensor.exponential_,
        "geometric_": lambda x: x.geometric_(0.1),
        "log_normal_": torch.Tensor.log_normal_,
        "multinomial": lambda x: x.multinomial(20),
        "multinomial with out": lambda x: torch.multinomial(x, 64, out=x.long()),
        "bernoulli with out": lambda x: torch.bernoulli(x / 2, out=x),
        "cauchy_": torch.Tensor.cauchy_,
        "rrelu": lambda x: functional.rrelu(-x, training=True),
        "rrelu's own generator": lambda x: torch.rrelu(
            -x, training=True, generator=torch.Generator("npu").manual_seed(1)
        ),
    }

    def body(me):
        mesh = init_device_mesh("npu", (2, 2))
        runs = []
        # Unseeded ranks take rank 0's state at the first draw.
        for seed in None, 1, 1:
            if seed:
                torch.manual_seed(seed)
            x = dtensor.ones(7, 64, device_mesh=mesh, placements=[R, S0])
            runs.append(
                {name: draw(x.clone()).to_local()[:3].tolist() for name, draw in draws.items()}
            )
        assert runs[0]["rand"] != runs[1]["rand"] and runs[1] == runs[2]
        dropped = functional.dropout(x.requires_grad_(), 0.25)
        assert_same(torch.autograd.grad(dropped.sum(), x)[0], dropped.full_tensor())
        return runs[0], torch.npu.get_rng_state().tolist()

    found, states = zip(*run_ranks(body, 4), strict=True)
    assert states == states[:1] * 4
    for name in draws:
        first, second, *replicas = (each[name] for each in found)
        assert first != second and replicas == [first, second], name


@pytest.mark.both_drivers
def test_small_and_uneven_shards_repeat_no_numbers_and_conditions_cover_all_shards():
    def body(me):
        mesh = init_device_mesh("npu", (2, 2))
        torch.manual_seed(0)
        drawn = []
        for shape in (2, 2), (4, 2), (3, 3), (5, 5), (1, 1), (6, 8):
            x = dtensor.rand(shape, device_mesh=mesh, placements=[S0, S1])
            drawn += x.to_local().flatten().tolist() + x.uniform_().to_local().flatten().tolist()
        x = dtensor.distribute_tensor(torch.arange(4.0).view(2, 2), mesh, [S0, S1])
        assert (x == 3).any() and not (x < 3).all() and (x < 4).all() and not (x > 3).any()
        return drawn

    drawn = list(itertools.chain(*run_ranks(body, 4)))
    assert len(set(drawn)) == len(drawn) == 190


@pytest.mark.parametrize(
    ("imports", "autoload"),
    [
        ("import torch, importlib.util; importlib.util.find_spec('torch.distributed.tensor')", "1"),
        ("import torch.distributed.tensor, torch_npu", "0"),
        pytest.param("import torch_npu", "1", marks=pytest.mark.long),
        pytest.param("import torch_npu.distributed.dtensor", "1", marks=pytest.mark.long),
        pytest.param("import torch._dynamo", "1", marks=pytest.mark.long),
    ],
)
def test_importing_dtensor_brings_the_strategies(imports, autoload):
    program = f"""
        {imports}
        from torch.distributed import tensor
        known = tensor.DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
        assert {{"aten.matmul.default", "aten.matmul_backward.default"}} <= set(map(str, known))
        assert "npu.npu_rms_norm.default" in map(str, known)
        print(type(tensor.__loader__).__name__)
    """
    outcome = run_python(program, {"TORCH_DEVICE_BACKEND_AUTOLOAD": autoload})
    assert outcome.stdout == "SourceFileLoader\n"
