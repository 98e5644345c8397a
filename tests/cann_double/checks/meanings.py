"""Compares each row that has a meaning with PyTorch on the CPU. Prints the name of each."""

from ctypes import c_double, c_float

import torch
import torch.nn.functional as F
from calls import TYPES, Gives, call, check, gradients, run
from torch import randn, tensor

aten = torch.ops.aten
ALL = [True, True, True]


def gives(results):
    return [Gives(it) for it in results]


def untouched(like):
    return Gives(like, like)


def check_resized(name, inputs, rooms, expected):
    shapes = run(name, *inputs, *rooms)[-len(rooms) :]
    for room, shape, wanted in zip(rooms, shapes, expected, strict=True):
        assert shape == list(wanted.shape)
        assert room.flatten()[: wanted.numel()].equal(wanted.flatten())


def pointwise():
    x, y, g = randn(4, 3).t() * 3, randn(3, 4), randn(3, 4)
    for name in "Round", "Trunc", "Log1p", "Expm1", "Log2":
        check(name, x, Gives(getattr(torch, name.lower())(x)))
    for name, result, *more in [
        ("FloorDivide", x // y, y),
        ("FloorDivides", x // 2, 2.0),
        ("DivMod", x.div(y, rounding_mode="trunc"), y, 1),
        ("RemainderTensorTensor", x % y, y),
        ("FmodTensor", x.fmod(y), y),
        ("Hardtanh", x.clamp(-1, 2), -1.0, 2.0),
        ("Softplus", F.softplus(x, 2, 3), 2.0, 3.0),
        ("LeakyRelu", F.leaky_relu(x, 0.1), 0.1),
        ("Elu", aten.elu(x, 2, 3, 4), 2.0, 3.0, 4.0),
        ("Tril", x.tril(1), 1),
        ("Triu", x.triu(1), 1),
        ("Roll", x.roll(1), [1], []),
        ("Flip", x.flip(1), [1]),
    ]:
        check(name, x, *more, Gives(result))
    for name, function, *more in [
        ("ThresholdBackward", F.relu, x, 0.0),
        ("SoftplusBackward", lambda x: F.softplus(x, 2, 3), x, 2.0, 3.0),
        ("LeakyReluBackward", lambda x: F.leaky_relu(x, 0.1), x, 0.1, False),
        ("EluBackward", F.elu, 1.0, 1.0, 1.0, False, x),
        ("HardtanhBackward", F.hardtanh, x, -1.0, 1.0),
        ("LogSigmoidBackward", F.logsigmoid, x, x),
    ]:
        check(name, g, *more, *gradients(function, g, x))
    for name in "Eq", "Ne", "Lt", "Le", "Gt", "Ge":
        check(f"{name}Scalar", x.round(), 1.0, Gives(getattr(x.round(), name.lower())(1)))
    check("LogSigmoidForward", x, Gives(F.logsigmoid(x)), untouched(x))
    check("NanToNum", x.log(), *map(c_float, (1, 2, 3)), Gives(x.log().nan_to_num(1, 2, 3)))
    check("Polar", x, y, Gives(z := torch.polar(x, y)))
    check("Mul", z.t(), z[:, 0], Gives(z.t() * z[:, 0]))
    check("Linspace", 1.0, (3,), 5, Gives(torch.linspace(1, 3, 5)))
    check("Eye", 2, 3, Gives(torch.eye(2, 3)))


def quirks_of_arithmetic():
    run("Round", tensor([-0.25]), out := torch.ones(1))
    assert not out.signbit()
    large, one, lowest = tensor([2**24 + 1]), tensor([1]), tensor([-(2**63)])
    check("DivMod", large, one, 1, Gives(large - 1))
    check("DivMod", large, one, 2, Gives(large))
    check("FloorDivide", lowest, -one, Gives(lowest))
    check("RemainderTensorTensor", large, one * 0, Gives(large))
    check("RemainderTensorTensor", large.int(), one.int() * 2, Gives(one.int() * 0))
    half = torch.ones(1, dtype=torch.float16)
    check("FloorDivide", half * 0.7, half * 0.1, Gives(half * 7))
    check("EqScalar", half * 0.1, 0.1, Gives(tensor([True])))
    check("GeScalar", half * 0.1, 0.1, Gives(tensor([False])))
    check("ForeachMulScalarV2", [half / 2], 65536.0, [Gives(half * torch.inf)])


def reductions_and_selection():
    x, n = randn(4, 5), tensor([3, 3, 0, 2, 2, 3])
    check("Topk", x, 2, 0, False, True, *gives(x.topk(2, 0, False)))
    check("Sort", n, True, 0, True, *gives(n.sort(stable=True, descending=True)))
    check("Cummax", x, 1, *gives(x.cummax(1)))
    check("Cumprod", x, (1,), TYPES[x.dtype], Gives(x.cumprod(1)))
    check("ProdDim", x, 1, False, TYPES[x.dtype], Gives(x.prod(1)))
    check("Std", x, None, 1, False, Gives(x.std()))
    check("VarCorrection", x, [1], 0, True, Gives(x.var(1, correction=0, keepdim=True)))
    check("VarMean", x, [0], 1, False, *gives(torch.var_mean(x, 0)))
    check("Aminmax", x, [0, 1], False, *gives(x.aminmax()))
    check("Histc", n, 4, (0,), (0,), Gives(n.float().histc(4).long()))
    check("Bincount", n, None, 5, Gives(n.bincount(minlength=5)))
    check("SearchSorted", n, n, False, True, n.argsort(), Gives(tensor([6, 6, 1, 3, 3, 6])))
    check("RepeatInterleaveTensor", n, 13, Gives(torch.repeat_interleave(n)))
    check("SplitWithSize", x, [2, 3], 1, gives(x.split([2, 3], 1)))
    rows, source, mask = tensor([2, 0]), randn(2, 5), x > 0
    check("IndexAdd", x, 0, rows, source, 2.0, Gives(x.index_add(0, rows, source, alpha=2)))
    check("InplaceIndexCopy", Gives(x.index_copy(0, rows, source), x), 0, rows, source)
    check("InplaceIndexFill", Gives(x.index_fill(0, rows, 7), x), 0, tensor([-2, 0, 9]), 7.0)
    check("InplaceMaskedFillScalar", Gives(x.masked_fill(mask[0], 7), x), mask[0], 7.0)
    check("InplaceMaskedScatter", Gives(x.masked_scatter(mask, -x), x), mask, -x)
    index = rows.view(2, 1).expand(2, 5)
    check("ScatterReduce", x, 0, index, source, 1, True, Gives(x.scatter_add(0, index, source)))
    check_resized("Nonzero", [mask], [n.new_empty(20, 2)], [mask.nonzero()])
    check_resized("MaskedSelect", [x, mask], [torch.empty(20)], [x[mask]])
    rooms = [n.clone() for _ in range(3)]
    check_resized("Unique2", [n, True, True, True], rooms, n.unique(True, True, True))
    check_resized("UniqueConsecutive", [n, True, True, 1000], rooms, n.unique_consecutive(*ALL[1:]))


def random_numbers():
    def draw(name, before, after, out):
        results = [out.clone() for _ in range(3)]
        for result, offset in zip(results, (0, 0, 4), strict=True):
            last = [] if after is not None else [result]
            run(name, *(before or [result, *after]), 7, offset, *last)
        assert results[0].equal(results[1]) and not results[0].equal(results[2])
        return results[0]

    out, weights = torch.empty(4000, dtype=torch.int64), tensor([1.0, 0, 3])
    assert draw("InplaceRandom", None, [-2, 3], out).unique().tolist() == [-2, -1, 0, 1, 2]
    assert draw("Randperm", [4000], None, out).sort()[0].equal(torch.arange(4000))
    counts = draw("Multinomial", [weights, 4000, True], None, out).bincount()
    assert counts[1] == 0 and abs(counts[0] - 1000) < 100
    pairs = draw("Multinomial", [weights.expand(2000, 3), 2, False], None, out.view(2000, 2))
    assert (pairs.sum(1) == 2).all() and abs((pairs[:, 0] == 0).sum() - 500) < 70
    flags = draw("InplaceBernoulliTensor", None, [torch.full([2000], 0.25)], out.view(2, 2000))
    assert abs(flags[0].sum() - 500) < 70 and (flags[1] > 1).all()


def images():
    x, w, b = randn(2, 4, 6, 6), randn(4, 2, 3, 3), randn(4)
    for transposed in False, True:
        how = [2, 2], [1, 1], [1, 1], transposed, [0, 0], 2
        g = torch.randn_like(y := aten.convolution(x, w, b, *how))
        check("Convolution", x, w, b, *how, Gives(y), 0)
        grads = aten.convolution_backward(g, x, w, [4], *how, ALL)
        check("ConvolutionBackward", g, x, w, [4], *how, ALL, 0, *gives(grads))

    g, eps, mean, variance = torch.randn_like(x), c_double(1e-5), torch.zeros(4), torch.ones(4)
    y = F.batch_norm(x, after := mean.clone(), spread := variance.clone(), b, -b, True)
    saved = x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)
    running = Gives(after, mean), Gives(spread, variance)
    check("BatchNorm", x, b, -b, *running, True, c_double(0.1), eps, Gives(y), *gives(saved))
    grads = gradients(lambda *it: F.batch_norm(it[0], None, None, *it[1:], True), g, x, b, b)
    check("BatchNormBackward", g, x, b, None, None, *saved, True, eps, ALL, *grads)
    y, mean, rstd = aten.native_group_norm(x, b, -b, 2, 4, 36, 2, 1e-5)
    check("GroupNorm", x, b, -b, 2, 4, 36, 2, eps, *gives((y, mean, rstd)))
    grads = gradients(lambda x, *it: F.group_norm(x, 2, *it), g, x, b, b)
    check("GroupNormBackward", g, x, mean, rstd, b, 2, 4, 36, 2, ALL, *grads)

    g, window = randn(2, 4, 3, 3), ([2], [2], [0], [1], False)
    y, places = aten.max_pool2d_with_indices(x, *window)
    check("MaxPool2dWithIndices", x, *window, Gives(y), Gives(places.int()))
    grads = gradients(lambda x: F.max_pool2d(x, 2), g, x)
    check("MaxPool2dWithIndicesBackward", g, x, places.int(), *window, *grads)
    window, grads = ([2], [], [0], False, True, 0, 0), gradients(torch.nn.AvgPool2d(2), g, x)
    check("AvgPool2d", x, *window, Gives(F.avg_pool2d(x, 2)))
    check("AvgPool2dBackward", g, x, *window, *grads)
    check("AdaptiveAvgPool2d", x, [3, 3], Gives(F.avg_pool2d(x, 2)))
    check("AdaptiveAvgPool2dBackward", g, x, *grads)
    check("ReflectionPad2d", x, [1, 2, 3, 0], Gives(F.pad(x, [1, 2, 3, 0], "reflect")))

    def resize(mode):
        return lambda x: F.interpolate(x, (9, 8), mode=mode)

    g, size, none = randn(2, 4, 9, 8), [9, 8], [c_double(0)] * 2
    check("UpsampleNearest2dV2", x, size, c_float(-1), c_float(-1), Gives(resize("nearest")(x)))
    check("UpsampleBilinear2d", x, size, False, *none, Gives(resize("bilinear")(x)))
    check("UpsampleBicubic2d", x, size, False, *none, Gives(resize("bicubic")(x)))
    start = g, size, list(x.shape)
    check("UpsampleNearest2dBackward", *start, *none, *gradients(resize("nearest"), g, x))
    check("UpsampleBilinear2dBackward", *start, False, *none, *gradients(resize("bilinear"), g, x))


def losses_and_layers():
    x, y, g, w = torch.rand(4, 3), torch.rand(4, 3), tensor(2.0), torch.rand(3)
    for name, function, before, after in [
        ("MseLoss", F.mse_loss, [], []),
        ("SmoothL1Loss", F.smooth_l1_loss, [], [c_float(1)]),
        ("BinaryCrossEntropy", F.binary_cross_entropy, [None], []),
    ]:
        check(name, x, y, *before, 1, *after, Gives(function(x, y)))
        check(f"{name}Backward", g, x, y, *before, 1, *after, gradients(function, g, x, y)[0])

    labels, zero = tensor([0, 2, -100, 1]), c_double(0)
    loss, log_prob = F.cross_entropy(x, labels, w).view(1), x.log_softmax(1)
    outputs = Gives(loss), Gives(log_prob), untouched(loss), untouched(loss)
    check("CrossEntropyLoss", x, labels, w, b"mean", -100, zero, zero, False, *outputs)
    grads = gradients(lambda x: F.cross_entropy(x, labels, w), g, x)
    settings = b"mean", -100, zero, zero
    check("CrossEntropyLossGrad", g, log_prob, labels, w, None, None, *settings, *grads)
    image, labels = randn(1, 3, 2, 2), labels.view(1, 2, 2)
    loss, total = aten.nll_loss2d_forward(image, labels, w, 1, -100)
    check("NLLLoss2d", image, labels, w, 1, -100, Gives(loss), Gives(total))
    grads = gradients(lambda x: F.nll_loss(x, labels, w), g, image)
    check("NLLLoss2dBackward", g, image, labels, w, 1, -100, total, *grads)

    rstd = (x + y).square().mean(1, True).rsqrt()
    check("AddRmsNorm", x, y, w, zero, *gives(((x + y) * rstd * w, rstd, x + y)))
    a, b = randn(2, 4, 5), randn(2, 5, 3)
    check("Baddbmm", x, a, b, 2.0, 3.0, Gives(2 * x + 3 * a @ b), 0)


def lists():
    x, y, z = ([torch.rand(3) + 1, torch.rand(2, 2) + 1] for _ in range(3))
    for name, results, *more in [
        ("AddScalarV2", torch._foreach_add(x, 2), 2.0),
        ("AddListV2", torch._foreach_add(x, y, alpha=2), y, 2.0),
        ("SubListV2", torch._foreach_sub(x, y, alpha=2), y, 2.0),
        ("MulScalarV2", torch._foreach_mul(x, 2), 2.0),
        ("MulScalar", torch._foreach_mul(x, 2), tensor(2.0)),
        ("MulList", torch._foreach_mul(x, y), y),
        ("DivScalarV2", torch._foreach_div(x, 2), 2.0),
        ("DivScalarList", torch._foreach_div(x, [2, 3]), [2.0, 3.0]),
        ("AddcmulScalarV2", torch._foreach_addcmul(x, y, z, 2), y, z, 2.0),
        ("AddcdivScalarV2", torch._foreach_addcdiv(x, y, z, 2), y, z, 2.0),
        ("LerpScalar", torch._foreach_lerp(x, y, 0.25), y, 0.25),
        ("Sqrt", torch._foreach_sqrt(x)),
        ("MaximumList", torch._foreach_maximum(x, y), y),
        ("Norm", torch._foreach_norm(x), (2,)),
        ("Copy", [it.half() for it in x]),
    ]:
        check(f"Foreach{name}", x, *more, gives(results))
    check("ForeachZeroInplace", [Gives(it * 0, it) for it in x])
    one, grad = torch.ones(1), tensor([1, torch.inf])
    check("ForeachNonFiniteCheckAndUnscale", [Gives(grad / 2, grad)], Gives(one, one * 0), one / 2)
    factors = c_double(2), c_double(0.5), 2
    check("AmpUpdateScale", one, one.int(), one * 0, *factors, Gives(one * 2), Gives(one.int() * 0))


def optimizers():
    p, g, m, v, one = randn(5), randn(5), randn(5), torch.rand(5), torch.ones(1)
    numbers = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.2, "eps": 1e-8}
    after = [[it.clone()] for it in (p, g / 4, m, v)]
    torch._fused_adamw_(*after, [], [tensor(3.0)], **numbers, amsgrad=False, maximize=False)
    after[1] = [g]
    for found, expected in (0, after), (1, [[p], [g * 0], [m], [v]]):
        state = [[Gives(new, old)] for (new,), old in zip(expected, (p, g, m, v), strict=True)]
        rest = one * 4, one * found, *map(c_double, numbers.values()), False, False
        check("FusedAdamw", *state, None, [untouched(one * 2)], *rest)
    velocity = 0.9 * m + g / 4 + 0.2 * p
    state = [Gives(p - 0.1 * velocity, p)], [Gives(g / 4, g)], [Gives(velocity, m)]
    check("FusedSgd", *state, one * 4, *map(c_float, (0.2, 0.9, 0.1, 0)), False, False, False)


def experts():
    x, w, g, counts = randn(5, 3), randn(3, 3, 2), randn(5, 2), tensor([2, 0, 3])
    y = torch.cat([x[:2] @ w[0], x[2:] @ w[2]])
    start, end = [None] * 6, [None] * 3
    check("GroupedMatmulV4", [x], [w], *start, counts, *end, 3, 0, 1, 0, [Gives(y)], None, None)
    sums = [Gives(torch.stack([x[:2].t() @ g[:2], w[1] * 0, x[2:].t() @ g[2:]]))]
    groups = *start, counts.cumsum(0), *end, 3, 2, 0, 0
    check("GroupedMatmulV4", [x.t()], [g], *groups, sums, None, None)

    x, g, probs, rows = randn(3, 4), randn(3, 4), torch.rand(3, 2), randn(6, 4)
    choices, sources = tensor([[0, 2], [1, 2], [0, 1]]), tensor([0, 2, 1, 2, 0, 1])
    places = tensor([0, 4, 2, 5, 1, 3], dtype=torch.int32)

    def combine(rows, probs):
        return (rows[places].view(3, 2, 4) * probs.unsqueeze(2)).sum(1)

    check("MoeTokenPermute", x, choices, 0, False, Gives(x[sources]), Gives(places))
    check("MoeTokenUnpermute", rows, places, probs, False, None, Gives(combine(rows, probs)))
    grads = gradients(combine, g, rows, probs)
    check("MoeTokenUnpermuteGrad", rows, g, places, probs, False, None, *grads)


if __name__ == "__main__":
    torch.manual_seed(0)
    # The double shares torch with its caller, and must work in this mode too.
    torch.use_deterministic_algorithms(True)
    call("aclInit", None)
    call("aclrtSetDevice", 0)
    pointwise()
    quirks_of_arithmetic()
    reductions_and_selection()
    random_numbers()
    images()
    losses_and_layers()
    lists()
    optimizers()
    experts()
    call("aclFinalize")
