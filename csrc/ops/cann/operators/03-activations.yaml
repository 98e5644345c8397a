title: Activations
rows:
  - operators: tanh
    dtypes: floats
    elementwise: Tanh(self, out)
    promotion: to_float
    samples: unary
  - operators: tanh_backward
    dtypes: floats
    elementwise: TanhBackward(x.expanded(0), x.expanded(1), out)
    samples: r.pairs()
  - operators: sigmoid
    dtypes: floats
    elementwise: Sigmoid(self, out)
    promotion: to_float
    samples: unary
  - operators: sigmoid_backward
    dtypes: floats
    elementwise: sigmoid_backward(x)
    samples: r.pairs()
  - operators: log_sigmoid_forward
    dtypes: floats
    call: LogSigmoidForward(self, out, buffer)
    outputs: {out: fresh(self), buffer: fresh(self)}
    # What the buffer holds is the vendor's own affair.
    check: follows_cpu(r, torch.nn.functional.logsigmoid, r(3, 4) * 10)
  - operators: log_sigmoid_backward
    dtypes: floats
    call: LogSigmoidBackward(grad_output, self, buffer, out)
    outputs: {out: fresh(self)}
    when: [has_one_dtype, has_one_size]
    check: follows_cpu(r, torch.nn.functional.logsigmoid, r(4, 3).T)
  - operators: relu
    dtypes: numbers
    elementwise: Clamp(self, 0, std::nullopt, out)
    samples: unary
  - operators: threshold_backward
    dtypes: floats
    elementwise: ThresholdBackward(grad_output, self, threshold, out)
    samples: "[(*each, edge) for each in r.pairs() for edge in (0, 0.5)]"
  - operators: threshold_backward
    dtypes: float64 integers
    elementwise: SWhere(self.le(threshold), fresh(out, {}).zero_(), grad_output, out)
    samples: "[(r(3, 4), r(4), 1)]"
  - operators: leaky_relu
    dtypes: floats
    elementwise: LeakyRelu(self, negative_slope, out)
    promotion: keep
    samples: "[(*each, 0.1) for each in unary(r)]"
  - operators: leaky_relu_backward
    dtypes: floats
    elementwise: >-
      LeakyReluBackward(x.expanded(0), x.expanded(1), negative_slope, self_is_result, out)
    promotion: keep
    when: [has_one_dtype, "!self_is_result || negative_slope.toDouble() >= 0"]
    samples: "[(*each, 0.1, is_result) for each in r.pairs() for is_result in (False, True)]"
  - operators: elu
    dtypes: floats
    elementwise: Elu(self, alpha, scale, input_scale, out)
    promotion: keep
    samples: "[*unary(r), (r(3, 4), 1.5, 1.1, 0.5)]"
  - operators: elu_backward
    dtypes: floats
    elementwise: >-
      EluBackward(x.expanded(0), alpha, scale, input_scale, is_result, x.expanded(1), out)
    promotion: keep
    when: [has_one_dtype, "!is_result || alpha.toDouble() >= 0"]
    samples: >-
      [(a, 1.5, 1.1, 0.5, is_result, b) for a, b in r.pairs() for is_result in (False, True)]
  - operators: hardtanh
    dtypes: floats
    elementwise: Hardtanh(self, min_val, max_val, out)
    promotion: keep
    when: [min_val.toDouble() <= max_val.toDouble()]
    samples: "[*unary(r), (r(3, 4) * 5, 0, 6)]"
  - operators: hardtanh_backward
    dtypes: floats
    elementwise: HardtanhBackward(x.expanded(0), x.expanded(1), min_val, max_val, out)
    promotion: keep
    when: [has_one_dtype]
    samples: "[(*each, -0.5, 1) for each in r.pairs()]"
  - operators: softplus
    dtypes: floats
    elementwise: Softplus(self, beta, threshold, out)
    samples: "[*unary(r), (r(3, 4), 1.3, 1)]"
  - operators: softplus_backward
    dtypes: floats
    elementwise: SoftplusBackward(x.expanded(0), x.expanded(1), beta, threshold, out)
    samples: "[(*each, 1.3, 1) for each in r.pairs()]"
  - operators: silu
    dtypes: floats
    elementwise: Silu(self, out)
    samples: finite
  - operators: silu_backward
    dtypes: floats
    elementwise: SiluBackward(x.expanded(0), x.expanded(1), out)
    samples: r.pairs()
  - operators: gelu
    dtypes: floats
    elementwise: GeluV2(self, approximate == "tanh", out)
    when: [has_known_approximation]
    samples: "[*finite(r), (r(3, 4), 'tanh')]"
  - operators: gelu_backward
    dtypes: floats
    elementwise: >
      GeluBackwardV2(x.expanded(0), x.expanded(1), approximate == "tanh" ? "tanh" : "none", out)
    when: [has_known_approximation]
    samples: "[(r(3, 4), r(3, 4), form) for form in ('none', 'tanh')]"
  - operators: _softmax _log_softmax
    dtypes: floats
    kernel: softmax
    when: [can_softmax]
    samples: "[(x, -1, False) for x in (*r.shapes(), r(3, 4) * 1e3)]"
  - operators: _softmax_backward_data _log_softmax_backward_data
    dtypes: floats
    kernel: softmax_backward
    when: [can_softmax]
    samples: "[(x, r(3, 4, 5).softmax(1), 1, r.dtype) for x in r.layouts()]"
