"""Compares each kernel in `ops` with PyTorch on the CPU. Prints the name of each."""

from ctypes import c_double, c_float

import torch
import torch.nn.functional as F
from calls import TYPES, Gives, call, check, gradients, run


def elementwise(random):
    x, y, z = random(4, 3, 5).permute(1, 0, 2), random(4, 9)[:, 2:7], random(3, 1, 1).abs() + 1
    for name, result, operands in [
        ("Add", x + 2 * y, (y, 2.0)),
        ("Adds", x + 6, (3.0, (2,))),
        ("Mul", x * y, (y,)),
        ("Muls", x * 0.3, (0.3,)),
        ("Div", x / z, (z,)),
        ("Divs", x / 3, ((3,),)),
        ("Lerps", x.lerp(y, 0.3), (y, 0.3)),
        ("Addcmul", x.addcmul(y, z, value=0.5), (y, z, 0.5)),
        ("Addcdiv", x.addcdiv(y, z, value=0.5), (y, z, 0.5)),
    ]:
        check(name, x, *operands, Gives(result))
        check(f"Inplace{name}", Gives(result, x), *operands)
    check("Sub", x, y, 2.0, Gives(x - 2 * y))
    check("Subs", x, 3.0, 2.0, Gives(x - 6))
    for name in ("Neg", "Sqrt", "Rsqrt", "Reciprocal"):
        check(name, x, Gives(getattr(torch, name.lower())(x)))
    check("PowTensorScalar", x, 3.0, Gives(x**3))
    check("PowTensorTensor", z, y, Gives(z**y))
    check("Lerp", x, y, z, Gives(x.lerp(y, z)))
    check("Clamp", x, -0.5, 0.25, Gives(x.clamp(-0.5, 0.25)))
    check("Clamp", x, None, 0.25, Gives(x.clamp(max=0.25)))

    g = random(*x.shape)
    check("Silu", x, Gives(F.silu(x)))
    check("SiluBackward", g, x, *gradients(F.silu, g, x))
    for number, form in enumerate(("none", "tanh")):
        gelu = torch.nn.GELU(form)
        check("GeluV2", x, number, Gives(gelu(x)))
        check("GeluBackwardV2", g, x, form.encode(), *gradients(gelu, g, x))
    check("Gelu", x, Gives(gelu(x)))
    check("GeluBackward", g, x, *gradients(gelu, g, x))

    def swiglu(x):
        return F.silu(x[:, :2]) * x[:, 2:]

    check("SwiGlu", x.contiguous(), 1, Gives(swiglu(x).contiguous()))
    check("SwiGluGrad", g[:, :2], x, -2, *gradients(swiglu, g[:, :2], x))


def functions_and_comparisons(random):
    x, y = random(4, 3, 5).permute(1, 0, 2), random(4, 5).round()
    for name in ("Abs", "Floor", "Exp", "Log", "Sin", "Cos", "Erf", "Tanh", "Sigmoid"):
        check(name, x, Gives(getattr(torch, name.lower())(x)))
    check("TanhBackward", y, x[0].tanh(), *gradients(torch.tanh, y, x[0]))
    for name in ("Maximum", "Minimum", "EqTensor", "NeTensor", "LtTensor", "LeTensor"):
        function = getattr(torch, name.removesuffix("Tensor").lower())
        check(name, x.round(), y, Gives(function(x.round(), y)))
    for name in ("And", "Or", "Xor"):
        function = getattr(torch, f"bitwise_{name.lower()}")
        check(f"Bitwise{name}Tensor", x.long(), y.long(), Gives(function(x.long(), y.long())))
    check("BitwiseNot", x.int(), Gives(~x.int()))
    check("BitwiseNot", x > 0, Gives(x <= 0))
    check("SWhere", y > 0, x, y, Gives(x.where(y > 0, y)))
    check("Arange", (7,), (-2,), (-4,), Gives(torch.arange(7, -2, -4)))
    check("Amax", x, [0, 2], False, Gives(x.amax([0, 2])))
    check("Amin", x, [1], True, Gives(x.amin(1, True)))
    check("All", x > -1, [1], False, Gives((x > -1).all(1)))
    check("Any", x > 1, [1], False, Gives((x > 1).any(1)))
    check("ArgMax", x, 1, False, Gives(x.argmax(1)))
    check("Cumsum", x, 1, TYPES[x.dtype], Gives(x.cumsum(1)))


def indexing(random):
    x, source = random(4, 3, 5).permute(1, 0, 2), random(2, 3, 5)
    index, rows = torch.rand(2, 4, 5).argsort(1)[:, :3], torch.tensor([2, 0, 2])
    check("IndexSelect", x, 1, rows, Gives(x[:, rows]))
    check("Gather", x, 1, index, Gives(x.gather(1, index)))
    check("Scatter", x, 1, index, source, 0, Gives(x.scatter(1, index, source)))
    check("ScatterAdd", x, 1, index // 2, source, Gives(x.scatter_add(1, index // 2, source)))
    check("Index", x, [rows, -rows], Gives(x[rows, -rows].contiguous()))
    added = x.index_put([rows, -rows], source[0], accumulate=True)
    check("IndexPutImpl", Gives(added, x), [rows, -rows], source[0], True, False)


def copies_and_reductions(random):
    x, y = random(4, 3, 5).permute(1, 0, 2), random(3, 2, 5)
    check("InplaceCopy", Gives(x[0].double().expand(2, 4, 5)), x[0])
    check("Cast", x, 3, Gives(x.int()))
    check("InplaceFillScalar", Gives(torch.full_like(x, 0.1)), 0.1)
    check("InplaceZero", Gives(torch.zeros_like(x)))
    check("Cat", [x, random(0), y], -2, Gives(torch.cat([x, y], 1)))
    check("Stack", [x, -x], -1, Gives(torch.stack([x, -x], -1)))
    check("ChunkCat", [x, y[0, 0]], 0, 2, Gives(torch._chunk_cat([x, y[0, 0]], 0, 2).float()))
    check("ReduceSum", x, [0, -1], True, 0, Gives(x.sum((0, 2), True, dtype=torch.float32)))
    check("ReduceSum", x[:0], [0], False, TYPES[x.dtype], Gives(x[:0].sum(0)))
    check("Mean", x, [], False, TYPES[x.dtype], Gives(x.mean()))
    for p in (0.0, 1.0, 2.0, float("inf"), float("-inf")):
        check("Norm", x, p, [1], False, Gives(x.norm(p, 1)))
    check("LinalgVectorNorm", x, 2.0, [], False, 0, Gives(x.float().norm()))
    g = random(*x.shape)
    for name, softmax in (("Softmax", torch.nn.Softmax(1)), ("LogSoftmax", torch.nn.LogSoftmax(1))):
        check(name, x, 1, Gives(softmax(x)))
        check(f"{name}Backward", g, softmax(x), 1, *gradients(softmax, g, x))


def layers(random):
    a, b, bias = random(2, 7, 5), random(2, 19, 5).mT, random(19)
    check("Mm", a[0], b[0], Gives(a[0] @ b[0]), 0)
    check("BatchMatMul", a, b, Gives(a @ b), 0)
    for left, right in ((a, b[0]), (a[:, None], b), (a[0, 0], b), (a, a[0, 0]), (bias, bias)):
        check("Matmul", left, right, Gives(left @ right), 0)
    check("Addmm", bias, a[0], b[0], 2.0, 0.5, Gives(bias.addmm(a[0], b[0], beta=2, alpha=0.5)), 0)

    x, g, w, shift, eps = a, random(2, 7, 5), random(5), random(5), c_double(1e-5)
    y, mean, rstd = torch.native_layer_norm(x, [5], w, shift, 1e-5)
    check("LayerNorm", x, [5], w, shift, eps, Gives(y), Gives(mean), Gives(rstd))
    wanted = gradients(lambda x, w, b: F.layer_norm(x, [5], w, b), g, x, w, shift)
    check("LayerNormBackward", g, x, [5], mean, rstd, w, shift, [True] * 3, *wanted)
    rstd = (x.float().square().mean(-1, True) + 1e-5).rsqrt()
    check("RmsNorm", x, w, eps, Gives(F.rms_norm(x, [5], w, 1e-5)), Gives(rstd))
    wanted = gradients(lambda x, w: F.rms_norm(x.float(), [5], w, 1e-5), g.float(), x, w.float())
    check("RmsNormGrad", g, x, rstd, w, *wanted)

    rows, table = torch.tensor([[1, 4, 4, 0, 2, 2, 2]] * 2), b[0].T[:5]
    check("Embedding", table, rows, Gives(table[rows]))
    wanted = torch.ops.aten.embedding_dense_backward(g, rows, 5, 4, True)
    check("EmbeddingDenseBackward", g, rows, 5, 4, True, Gives(wanted))
    for reduction in range(3):
        inputs = x[0], rows[0], w.abs(), reduction, 4
        loss, total = torch.ops.aten.nll_loss_forward(*inputs)
        check("NLLLoss", *inputs, Gives(loss), Gives(total) if reduction else total)
        wanted = torch.ops.aten.nll_loss_backward(loss, *inputs, total)
        check("NLLLossBackward", loss, *inputs, total, Gives(wanted))

    before = [x, random(2, 7, 5), random(2, 7, 5).abs(), random(2, 7, 5).abs()]
    p, m, v, peak = after = [it.clone() for it in before]
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
    lists = [p], [g], [m], [v], [peak], [torch.tensor(3.0)]
    torch._fused_adamw_(*lists, **settings, amsgrad=True, maximize=True)
    numbers = map(c_float, settings.values())
    check("ApplyAdamWV2", *map(Gives, after, before), g, torch.tensor([2]), *numbers, True, True)


def rotary(random):
    x, g, cos, sin = random(2, 3, 4, 6), random(2, 3, 4, 6), random(1, 3, 1, 6), random(1, 3, 1, 6)
    turns = [
        lambda x: torch.cat([-x[..., 3:], x[..., :3]], -1),
        lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
    ]
    for mode, turn in enumerate(turns):

        def rotate(x, cos, sin, turn=turn):
            return x * cos + turn(x) * sin

        check("RotaryPositionEmbedding", x, cos, sin, mode, Gives(rotate(x, cos, sin)))
        wanted = gradients(rotate, g, x, cos, sin)
        check("RotaryPositionEmbeddingGrad", g, cos, sin, x, mode, *wanted)


def attention(random, layout, sparse):
    def laid_out(x):
        x = x if layout == "BNSD" else x.transpose(1, 2)
        x = x.flatten(2) if "H" in layout else x
        return x.transpose(0, 1) if layout == "SBH" else x

    q, g, k, v = random(2, 4, 5, 8), random(2, 4, 5, 8), random(2, 2, 7, 8), random(2, 2, 7, 8)
    bias, bits = random(2, 4, 5, 7), torch.randint(256, [48], dtype=torch.uint8)
    kept = (bits[:, None] >> torch.arange(8) & 1).flatten()[:280].view(bias.shape)
    excluded = torch.ones(5, 7, dtype=torch.bool).triu([2, 4, 1, 3][sparse])
    mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1) if sparse >= 2 else excluded

    def attend(q, k, v):
        k, v = k.repeat_interleave(2, 1).float(), v.repeat_interleave(2, 1).float()
        scores = ((q.float() @ k.mT + bias) * 0.3).masked_fill(excluded, -torch.inf)
        return ((scores.softmax(-1) * kept / 0.5) @ v).to(q.dtype)

    inputs, extras, empty = [*map(laid_out, (q, k, v))], (bias, bits, None, mask), random(0)
    settings = None, c_double(0.3), c_double(0.5), 99, 99, 4, layout.encode(), 0, sparse
    statistics, out = (torch.empty(2, 4, 5, 8), torch.empty(2, 4, 5, 8)), laid_out(attend(q, k, v))
    check("FlashAttentionScore", *inputs, *extras, *settings, *statistics, empty, Gives(out))
    wanted = [Gives(laid_out(it.expected)) for it in gradients(attend, g, q, k, v)]
    saved = *statistics, empty, out
    check(
        "FlashAttentionScoreGrad", *inputs, laid_out(g), *extras, *saved, *settings, *wanted, empty
    )


def integers_and_promotion():
    big, flags = torch.tensor([2**62 + 1, -3]), torch.tensor([True, False])
    small = torch.tensor([100, -7], dtype=torch.int8)
    check("Adds", big, (2,), (1,), Gives(big + 2))
    check("Mul", small, small, Gives((small * small).long()))
    check("Add", small, small.byte(), (1,), Gives((small + small.byte()).int()))
    check("Add", flags, flags, (1,), Gives(flags + flags))
    check("Muls", small, 0.5, Gives(small * 0.5))
    check("Div", small, flags, Gives(small / flags))
    check("PowTensorScalar", small.long(), (9,), Gives(small.long() ** 9))
    check("ReduceSum", big, [0], False, 9, Gives(big.sum()))
    check("ReduceSum", flags, [0], False, 9, Gives(flags.sum()))
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    for dtype in (torch.float16, torch.bfloat16):
        every = patterns.view(dtype)
        # Halfway between neighbours too, where rounding has to go to the even one.
        wide = torch.cat([every.float(), every[1:].float() / 2 + every[:-1].float() / 2])
        for source, wanted in ((every, every.float()), (wide, wide.to(dtype))):
            run("Cast", source, TYPES[wanted.dtype], out := torch.empty_like(wanted))
            torch.testing.assert_close(out, wanted, rtol=0, atol=0, equal_nan=True)


def random_numbers():
    x, again, other = torch.empty(20000), torch.empty(20000), torch.empty(20000)
    for out, offset in ((x, 0), (again, 0), (other, 4)):
        run("InplaceNormal", out, c_float(1), c_float(2), 7, offset)
    assert x.equal(again) and abs(torch.stack([x, other]).corrcoef()[0, 1]) < 0.05
    assert abs(x.mean() - 1) < 0.05 and abs(x.std() - 2) < 0.05
    run("InplaceUniform", x, c_double(2), c_double(4), 7, 0)
    assert 2 <= x.min() < 2.01 and 3.99 < x.max() < 4 and abs(x.mean() - 3) < 0.02
    mask, p = torch.empty(2512, dtype=torch.uint8), c_double(0.25)
    run("Dropout", x, p, True, 7, 0, other, mask)
    assert abs((other == 0).float().mean() - 0.25) < 0.02
    check("DropoutGenMask", [20000], p, 7, 0, Gives(mask))
    check("DropoutDoMask", x, mask, p, Gives(x * (other != 0) / 0.75))
    check("DropoutBackward", x, mask, c_double(1 / 0.75), Gives(other))
    check("Dropout", x, p, False, 8, 0, Gives(x), Gives(mask, mask))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    call("aclInit", None)
    call("aclrtSetDevice", 0)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):

        def random(*shape, dtype=dtype):
            return torch.randn(shape).to(dtype)

        for family in (elementwise, copies_and_reductions, layers, rotary):
            family(random)
        functions_and_comparisons(random)
        indexing(random)
        for sparse, layout in enumerate(("BSH", "SBH", "BSND", "BNSD")):
            attention(random, layout, sparse)
    integers_and_promotion()
    random_numbers()
    call("aclFinalize")
