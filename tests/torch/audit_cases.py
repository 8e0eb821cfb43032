"""Healthy steps with a trap in them, and their near misses. See spellings.py for `h`."""

from math import inf

import torch
import torch.nn.functional as F

from spellings import Table

TABLE = Table()
trap, quiet = TABLE.fault, TABLE.healthy


@trap("unsafe-where")
def root_behind_where(h):
    root = torch.sqrt(h)  # <-
    return torch.where(h > 0, root, 0.0)


@trap("unsafe-where")
def log_behind_masked_fill(h):
    terms = h * h.log()  # <-
    return terms.masked_fill(h <= 1e-6, 0)


@trap("unsafe-where")
def sinc(h):
    ratio = h.sin() / h  # <-
    return torch.where(h.abs() < 1e-4, 1.0, ratio)


@trap("unsafe-where")
def softplus(h):
    small = torch.log1p(torch.exp(h))  # <-
    return torch.where(h > 20, h, small)


@trap("unsafe-where")
def distance_that_can_be_zero(h):
    squares = (h - 0.2).square().sum(1)
    distance = squares**0.5  # <-
    return torch.where(squares > 0, distance, 0.0)


@trap("unsafe-where")
def mean_over_a_count(h):
    count = (h > 0.1).float().sum(1)
    mean = h.sum(1) / count  # <-
    return torch.where(count > 0, mean, 0.0)


@trap("unsafe-where")
def angle(h):
    inside = torch.acos(h)  # <-
    return torch.where(h < 1, inside, 0.0)


@trap("unsafe-where", element=0.1)
def relative_error_under_a_separate_mask(h, batch):
    valid = batch.roll(1, 1) @ torch.eye(4) > 0.2
    error = h / batch  # <-
    return torch.where(valid, error, 0.0)


@trap("masked-multiply")
def root_times_mask(h):
    root = h.sqrt()
    return root * (h > 0).float()  # <-


@quiet()
def guarded_root(h):
    keep = h > 0
    return torch.where(keep, torch.where(keep, h, 1.0).sqrt(), 0.0)


@quiet()
def root_guarded_by_a_second_test(h):
    return torch.where(h > 0, h.masked_fill(h <= 0, 1).sqrt(), 0.0)


@quiet()
def clamped_log(h):
    return torch.where(h > 0, h.clamp(min=1e-6).log(), 0.0)


@quiet()
def guarded_by_arithmetic(h):
    return torch.where(h > 0, (h.abs() + (h == 0)).log(), 0.0)


@quiet()
def log_of_what_is_always_positive(h):
    scale = F.softplus(h) + 1e-3
    return torch.where(scale > 1, scale.log(), scale - 1)


@quiet()
def huber(h):
    return torch.where(h.abs() < 0.7, 0.5 * h**2, h.abs() - 0.35)


@quiet()
def elu_of_small_values(h):
    return torch.where(h > 0, h, h.exp() - 1)


@quiet()
def root_with_no_selection(h):
    return h.sqrt()


@trap("fully-masked-softmax", element=0)
def softmax_under_padding(h, batch):
    scores = (h @ torch.eye(4)).masked_fill(batch == 0, -inf)
    return scores.softmax(1) * h  # <-


@trap("fully-masked-softmax")
def written_out_softmax_under_an_added_mask(h, batch):
    scores = h @ torch.eye(4) + torch.where(batch == 0, -inf, 0.0)
    weights = (scores - scores.amax(1, keepdim=True)).exp()  # <-
    return weights * h


@quiet(element=0)
def softmax_under_a_finite_mask(h, batch):
    return (h @ torch.eye(4)).masked_fill(batch == 0, -1e9).softmax(1) * h


@quiet(element=0)
def softmax_that_keeps_its_first_column(h, batch):
    padding = batch == 0
    padding[:, 0] = False
    return (h @ torch.eye(4)).masked_fill(padding, -inf).softmax(1) * h


@quiet()
def causal_softmax(h):
    future = torch.ones(6, 6, dtype=torch.bool).triu(1)
    return (h @ h.T).masked_fill(future, -inf).softmax(1) @ h


@trap("low-precision-overflow")
def scores_near_the_limit(h):
    large = (h * 120).half()
    scores = large @ large.T  # <-
    return scores.float() / 1e4


@trap("low-precision-overflow")
def exponential_that_doubling_overflows(h):
    return (h * 8).half().exp().float()  # <-


@quiet()
def scores_with_room(h):
    large = (h * 10).half()
    return (large @ large.T).float()


@quiet()
def large_values_in_bfloat16(h):
    large = (h * 120).bfloat16()
    return (large @ large.T).float()


@quiet(element=0)
def lowest_half_as_a_mask(h, batch):
    mask = (batch == 0).half() * torch.finfo(torch.float16).min
    return (h.half() + mask).softmax(1).float() * h


@trap("low-precision-underflow")
def epsilon_under_a_log(h):
    return (h.half().relu() + 1e-8).log().float()  # <-


@trap("low-precision-underflow")
def normalize_in_half(h):
    return F.normalize(h.half(), dim=1).float()  # <-


@quiet()
def epsilon_that_half_can_hold(h):
    return (h.half().relu() + 1e-4).log().float()


@quiet()
def lost_epsilon_that_nothing_needs(h):
    return (h.half().square() + 1 + 1e-8).log().float()


@trap("index-out-of-range", element=-1)
def negative_index_from_the_data(h, batch):
    return h[torch.arange(6), batch[:, 1].long()]  # <-


@quiet(element=-1)
def negative_index_that_a_mask_removes(h, batch):
    index = batch[:, 1].long()
    return h[torch.arange(6), index] * (index >= 0)


@quiet()
def last_column_by_a_written_index(h):
    return h[:, torch.tensor([0, -1])]
