title: Random numbers
rows:
  - operators: normal_
    dtypes: floats
    kernel: normal
    when: [has_valid_distribution]
    check: "draws(r, lambda x: x.normal_(1, 2), mean=1, variance=4)"
  - operators: uniform_
    dtypes: floats
    kernel: uniform
    when: [has_valid_distribution]
    check: "draws(r, lambda x: x.uniform_(-1, 3), mean=1, variance=16 / 12)"
  - operators: exponential_
    dtypes: floats
    kernel: exponential
    when: [lambd > 0]
    check: "draws(r, lambda x: x.exponential_(2), mean=0.5, variance=0.25)"
  - operators: bernoulli_.float
    dtypes: usual
    kernel: bernoulli
    when: [has_valid_distribution]
    check: "draws(r, lambda x: x.bernoulli_(0.2), mean=0.2, variance=0.16)"
  - operators: bernoulli_.Tensor
    dtypes: usual
    kernel: bernoulli_by_element
    when: [p.is_floating_point(), "at::is_expandable_to(p.sizes(), self.sizes())"]
    check: "draws(r, lambda x: x.bernoulli_(x[:1].float() / 5), mean=0.2, variance=0.16)"
  - operators: random_ random_.from random_.to
    dtypes: usual
    kernel: random_integers
    when: [can_draw_integers]
    check: draws_integers
  - operators: randperm.generator_out
    dtypes: numbers
    kernel: randperm
    when: [can_permute]
    check: permutes
    sample_dtypes: indices
  - operators: multinomial
    dtypes: floats float64
    kernel: multinomial
    when: [can_sample]
    check: >-
      draws(r, lambda x: x[:3].cumsum(0).multinomial(len(x), True), mean=4 / 3, variance=5 / 9)
  - operators: native_dropout
    dtypes: floats float64
    kernel: native_dropout
    when: [has_valid_distribution]
    check: drops
  - operators: native_dropout_backward
    dtypes: floats float64
    elementwise: Mul(grad_output, mask, out), out.mul_(scale)
    promotion: keep
    when: [has_bool_mask]
    samples: "[(r(3, 4), r.mask(3, 4), 1.25)]"
