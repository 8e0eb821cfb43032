"""Faults of domains, ranges, precision and matrices."""

from math import nan

import torch
import torch.nn.functional as F
from torch.distributions import Normal

from spellings import Table

TABLE = Table()
fault, healthy = TABLE.fault, TABLE.healthy


@fault("singular-gradient", element=0)
def power_half_at_zero(h):
    return h**0.5  # <-


@fault("singular-gradient", element=0)
def gamma_curve_with_learnt_exponent(h):
    return h.pow(h.mean())  # <-


@fault("singular-gradient", row=0)
def written_out_norm(h):
    return h.square().sum(1).sqrt()  # <-


@fault("singular-gradient", element=1)
def acos_at_one(h):
    return torch.acos(h)  # <-


@fault("singular-gradient", element=1)
def asin_at_one(h):
    return torch.asin(h)  # <-


@fault("singular-gradient", row=0, fixed=False)
def hypot_at_origin(h):
    return torch.hypot(h[:, 0], h[:, 1])  # <-


@fault("singular-gradient", row=0.5)
def root_of_zero_variance(h):
    return h.var(1).sqrt()  # <-


@fault("singular-gradient", element=0)
def root_of_magnitude(h):
    return h.abs().sqrt()  # <-


@fault("singular-gradient", samples=None)
def root_mean_square_of_exact_fit(h, batch):
    return F.mse_loss(h, batch).sqrt()  # <-


@fault("singular-gradient", element=0, fixed=False)
def entropy_by_xlogy(h):
    return torch.xlogy(h, h)  # <-


@fault("singular-gradient", element=0)
def penalty_on_gradient_of_power(h):
    energy = h**1.5  # <-
    (force,) = torch.autograd.grad(energy.sum(), h, create_graph=True)
    return force.square()


@fault("divide-by-zero", row=0)
def normalise_zero_row(h):
    return h / h.norm(dim=1, keepdim=True)  # <-


@fault("divide-by-zero", row=0.5)
def min_max_scaling(h):
    low, high = h.amin(1, keepdim=True), h.amax(1, keepdim=True)
    return (h - low) / (high - low)  # <-


@fault("divide-by-zero", row=0)
def rms_norm_without_epsilon(h):
    return h * torch.rsqrt(h.square().mean(1, keepdim=True))  # <-


@fault("divide-by-zero", element=0, fixed=False)
def negative_power(h):
    return h**-2  # <-


@fault("divide-by-zero", element=0, fixed=False)
def reciprocal(h):
    return h.reciprocal()  # <-


@fault("divide-by-zero", row=-1)
def dice_of_dead_activations(h):
    active = h.relu()
    return (active * active).sum(1) / active.sum(1)  # <-


@fault("divide-by-zero", row=0.5)
def layer_norm_without_epsilon(h):
    return F.layer_norm(h, (4,), eps=0) * h  # <-


@fault("divide-by-zero", element=0)
def remainder_by_zero(h):
    return torch.fmod(h + 1, h)  # <-


@fault("log-of-nonpositive", element=50)
def log_of_saturated_sigmoid(h):
    return -torch.log(1 - h.sigmoid())  # <-


@fault("log-of-nonpositive", element=200)
def log_of_softmax(h):
    return h.softmax(1).log()  # <-


@fault("log-of-nonpositive", element=20)
def tanh_correction(h):
    return torch.log1p(-(h.tanh() ** 2))  # <-


@fault("log-of-nonpositive", element=0)
def decibels(h):
    return 10 * torch.log10(h)  # <-


@fault("log-of-nonpositive", element=-1, fixed=False)
def normal_with_negative_scale(h, batch):
    return Normal(batch, h, validate_args=False).log_prob(batch + 1)  # <-


@fault("log-of-nonpositive", element=0)
def entropy_of_zero_probability(h):
    return -(h * h.log())  # <-


@fault("log-of-nonpositive", element=0)
def log_hidden_by_clamp(h):
    return h.log().clamp(min=-100)  # <-


@fault("log-of-nonpositive", element=-1, fixed=False)
def kl_with_negative_target(h, batch):
    return F.kl_div(h.log_softmax(1), batch, reduction="batchmean")  # <-


@fault("domain-error", element=-1, fixed=False)
def fractional_power_of_negative(h):
    return h ** (1 / 3)  # <-


@fault("domain-error", element=1.0000002)
def acos_just_beyond_one(h):
    return torch.acos(h)  # <-


@fault("domain-error", element=1)
def atanh_at_one(h):
    return torch.atanh(h)  # <-


@fault("domain-error", element=-0.5, fixed=False)
def acosh_below_one(h):
    return torch.acosh(1 + h)  # <-


@fault("domain-error", element=-1, fixed=False)
def root_checked_by_distribution(h):
    mean = h.sqrt()  # <-
    return Normal(mean, 1.0).log_prob(h)


@fault("domain-error", element=-1, fixed=False)
def root_hidden_by_nan_to_num(h):
    root = h.sqrt()  # <-
    return torch.nan_to_num(root)


@fault("domain-error", element=-1, fixed=False)
def root_before_binary_cross_entropy(h):
    chance = h.sqrt()  # <-
    return F.binary_cross_entropy(chance, torch.ones_like(chance))


@fault("exp-overflow", element=100)
def written_out_softmax(h):
    powers = h.exp()  # <-
    return powers / powers.sum(1, keepdim=True)


@fault("exp-overflow", element=-100)
def written_out_sigmoid(h):
    return 1 / (1 + torch.exp(-h))  # <-


@fault("exp-overflow", element=100, fixed=False)
def log_cosh(h):
    return h.cosh().log()  # <-


@fault("exp-overflow", element=50, fixed=False)
def power_of_ten(h):
    return torch.pow(10.0, h)  # <-


@fault("exp-overflow", element=200, fixed=False)
def power_of_two(h):
    return torch.exp2(h)  # <-


@fault("exp-overflow", element=100, fixed=False)
def poisson_loss(h, batch):
    return F.poisson_nll_loss(h, batch)  # <-


@fault("exp-overflow", element=100, fixed=False)
def ratio_clipped_too_late(h):
    ratio = h.exp()  # <-
    return ratio.clamp(0.8, 1.2)


@fault("overflow", element=1e25, fixed=False)
def square_of_outlier(h):
    return h.square()  # <-


@fault("overflow", element=3, fixed=False)
def repeated_squaring(h):
    for _ in range(8):
        h = h * h  # <-
    return h


@fault("overflow", row=1e12, fixed=False)
def long_product(h):
    return h.prod(1)  # <-


@fault("overflow", row=1e12, fixed=False)
def long_product_along_the_last_axis(h):
    return h.prod(-1)  # <-


@fault("overflow", element=1e-30, fixed=False)
def gradient_of_reciprocal_of_tiny(h):
    return 1 / h  # <-


@fault("low-precision-overflow", element=300)
def variance_in_half(h):
    return h.half().pow(2).mean(1).float()  # <-


@fault("low-precision-overflow", element=1e5, fixed=False)
def cast_to_half(h):
    return h.half().float()  # <-


@fault("low-precision-overflow", element=15, fixed=False)
def exp_in_half(h):
    return h.half().exp().float()  # <-


@fault("low-precision-overflow", row=3e4, fixed=False)
def sum_in_half(h):
    return h.half().sum(1).float()  # <-


@fault("low-precision-overflow", element=1000, fixed=False)
def cast_to_float8(h):
    return (h * 100).to(torch.float8_e5m2).float()  # <-


@fault("low-precision-overflow", row=-1)
def large_mask_cast_to_half(h, batch):
    bias = torch.where(batch < 0, -1e9, 0.0).half()  # <-
    return (h.half() + bias).softmax(1).float() * h


@fault("low-precision-underflow", row=0)
def normalise_with_lost_epsilon(h):
    return F.normalize(h.half(), dim=1).float()  # <-


@fault("low-precision-underflow", element=0)
def log_with_lost_epsilon(h):
    return torch.log(h.half() + 1e-10).float()  # <-


@fault("low-precision-underflow", row=1e-5)
def squares_vanish_in_half(h):
    small = h.half()
    return (small / small.square().sum(1, keepdim=True).sqrt()).float()  # <-


@fault("low-precision-underflow", element=8)
def one_minus_sigmoid_in_bfloat16(h):
    return torch.log(1 - h.bfloat16().sigmoid()).float()  # <-


@fault("low-precision-underflow", element=1)
def clamp_margin_lost_in_bfloat16(h):
    chance = h.bfloat16().clamp(1e-4, 1 - 1e-4)
    return torch.log(1 - chance).float()  # <-


@fault("label-out-of-range", element=4, fixed=False)
def label_equal_to_class_count(h, batch):
    return F.cross_entropy(h, batch[:, 1].long())  # <-


@fault("label-out-of-range", element=-1, fixed=False)
def ignore_value_that_is_not_ignored(h, batch):
    return F.nll_loss(h.log_softmax(1), batch[:, 1].long())  # <-


@fault("label-out-of-range", element=4, fixed=False)
def one_hot_of_bad_label(h, batch):
    return F.one_hot(batch[:, 1].long(), 4) * h  # <-


@fault("label-out-of-range", element=4, fixed=False)
def margin_loss_with_bad_label(h, batch):
    return F.multi_margin_loss(h, batch[:, 1].long())  # <-


@fault("index-out-of-range", element=9, fixed=False)
def embedding_beyond_table(h, batch):
    return F.embedding(batch.long(), torch.ones(9, 2)).sum(-1) * h  # <-


@fault("index-out-of-range", element=4, fixed=False)
def gather_beyond_axis(h, batch):
    return h.gather(1, batch.long())  # <-


@fault("index-out-of-range", element=7, fixed=False)
def scatter_beyond_axis(h, batch):
    return torch.zeros(6, 4).scatter_add(1, batch.long(), h)  # <-


@fault("index-out-of-range", element=9, fixed=False)
def embedding_bag_beyond_table(h, batch):
    return F.embedding_bag(batch.long(), torch.ones(9, 4)) * h  # <-


@fault("nonfinite-input", element=nan, fixed=False)
def missing_feature(h):
    return h.tanh()


@fault("singular-matrix", row=0)
def inverse_of_zero_matrix(h):
    return torch.linalg.inv(h.view(6, 2, 2))  # <-


@fault("singular-matrix", row=0.5)
def cholesky_of_rank_one(h):
    factors = h.view(6, 2, 2)
    return torch.linalg.cholesky(factors @ factors.mT - 1e-7 * torch.eye(2))  # <-


@fault("domain-error", element=-1, fixed=False)
def root_before_cholesky(h):
    scales = h.sqrt()  # <-
    return torch.linalg.cholesky(torch.diag_embed(scales))


@fault("exp-overflow", element=100, fixed=False)
def weights_before_sampling(h):
    weights = h.exp()  # <-
    return h.gather(1, torch.multinomial(weights, 1))


@fault("singular-matrix", row=0)
def log_determinant_of_zero_matrix(h):
    return torch.logdet(torch.diag_embed(h))  # <-


@fault("singular-matrix", row=0)
def solve_with_zero_matrix(h):
    return torch.linalg.solve(torch.diag_embed(h), h + 1)  # <-


@fault("degenerate-spectrum", row=0.5)
def eigenvectors_of_repeated_values(h):
    _, vectors = torch.linalg.eigh(torch.diag_embed(h))  # <-
    return vectors.square() * torch.arange(16.0).view(4, 4)


@fault("degenerate-spectrum", row=0.5)
def rotation_from_repeated_singular_values(h):
    left, _, right = torch.linalg.svd(torch.diag_embed(h))  # <-
    return (left @ right) * torch.arange(16.0).view(4, 4)


@fault("infeasible-alignment", element=3, fixed=False)
def target_with_repeats_longer_than_input(h, batch):
    logs = (h.T[..., None] * torch.arange(3.0)).log_softmax(-1)
    lengths = batch[:, 1].ceil().long()
    return F.ctc_loss(logs, torch.ones(6, 3, dtype=torch.long), torch.full((6,), 4), lengths)  # <-


@healthy(row=0)
def norm_of_zero_row(h):
    return h.norm(dim=1)


@healthy(element=200)
def stable_softplus(h):
    return F.softplus(h) + h.logsumexp(1, keepdim=True)


@healthy(element=0)
def product_with_zero_factor(h):
    return h.prod(1)
