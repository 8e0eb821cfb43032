"""Faults of selections, masks and empty sets, and healthy code that looks like them."""

from math import inf, nan

import torch
import torch.nn.functional as F

from spellings import Table

TABLE = Table()
fault, healthy = TABLE.fault, TABLE.healthy


@fault("unsafe-where", element=-1)
def power_then_masked_fill(h):
    root = h**0.5  # <-
    return root.masked_fill(h < 0, 0)


@fault("unsafe-where", element=-1)
def root_then_boolean_index(h):
    root = h.sqrt()  # <-
    return root[h > 0]


@fault("unsafe-where", element=0)
def log_then_assignment(h):
    terms = h * h.log()  # <-
    terms[h == 0] = 0
    return terms


@fault("unsafe-where", element=0)
def sinc_by_where(h):
    ratio = h.sin() / h  # <-
    return torch.where(h == 0, 1.0, ratio)


@fault("unsafe-where", element=200)
def softplus_by_where(h):
    small = torch.log1p(torch.exp(h))  # <-
    return torch.where(h > 20, h, small)


@fault("unsafe-where", element=0)
def root_at_zero_times_mask(h):
    root = torch.sqrt(h)  # <-
    return root * (h > 0).float()


@fault("unsafe-where", element=-1)
def root_then_masked_select(h):
    root = torch.sqrt(h)  # <-
    return torch.masked_select(root, h > 0)


@fault("unsafe-where", element=-1)
def root_then_gather(h):
    root = torch.sqrt(h)  # <-
    return root.gather(1, torch.zeros(6, 1, dtype=torch.long))


@fault("unsafe-where", element=-1)
def root_then_slice(h):
    root = torch.sqrt(h)  # <-
    return root[:, 2:]


@fault("unsafe-where", element=0)
def reciprocal_then_where_on_isfinite(h):
    inverse = 1 / h  # <-
    return torch.where(torch.isfinite(inverse), inverse, torch.zeros_like(inverse))


@fault("unsafe-where", row=-1)
def mean_by_integer_count_then_where(h, batch):
    count = (batch > 0).sum(1)
    mean = h.sum(1) / count  # <-
    return torch.where(count > 0, mean, 0.0)


@fault("unsafe-where", row=0)
def degree_normalisation(h):
    scale = h.sum(1).pow(-0.5)  # <-
    return scale.masked_fill(scale.isinf(), 0)


@fault("unsafe-where", row=0, samples=range(6))
def distances_without_diagonal(h):
    distance = (h[:, None] - h[None]).square().sum(-1).sqrt()  # <-
    return distance[~torch.eye(6, dtype=torch.bool)]


@fault("unsafe-where", element=-1)
def missing_target_then_where(h, batch):
    target = torch.where(batch < 0, nan, batch)
    error = (h - target) ** 2  # <-
    return torch.where(target.isnan(), 0.0, error)


@fault("fully-masked-softmax", row=-1)
def softmax_of_padding_row_then_fill(h, batch):
    weights = (h + torch.where(batch < 0, -inf, 0.0)).softmax(-1)  # <-
    return weights.masked_fill(batch < 0, 0) * h


@fault("masked-multiply", element=0)
def log_times_mask(h):
    logs = torch.log(h)
    return logs * (h > 0)  # <-


@fault("masked-multiply", element=-1)
def root_blended_by_mask(h):
    mask = (h > 0).float()
    root = h.sqrt()
    return mask * root + (1 - mask) * h  # <-


@fault("masked-multiply", element=0, fixed=False)
def log_times_mask_by_einsum(h):
    logs = torch.log(h)
    return torch.einsum("bc,bc->b", logs, (h > 0).float())  # <-


@fault("masked-multiply", element=0)
def log_times_one_hot(h):
    logs = torch.log(h)
    return -(F.one_hot(torch.zeros(6, dtype=torch.long), 4) * logs).sum(1)  # <-


@fault("fully-masked-softmax", row=-1)
def softmax_of_additive_mask(h, batch):
    bias = torch.zeros_like(h).masked_fill(batch < 0, -inf)
    return (h + bias).softmax(-1) * h  # <-


@fault("fully-masked-softmax", row=-1)
def log_softmax_of_masked_row(h, batch):
    logs = F.log_softmax(h.masked_fill(batch < 0, -inf), -1)  # <-
    return logs[:, 0]


@fault("fully-masked-softmax", row=-1)
def written_out_softmax(h, batch):
    scores = torch.where(batch < 0, -inf, h)
    powers = (scores - scores.max(-1, keepdim=True).values).exp()  # <-
    return powers / powers.sum(-1, keepdim=True) * h


@fault("fully-masked-softmax", row=-1, fixed=False)
def softmax_without_a_peak(h, batch):
    powers = h.masked_fill(batch < 0, -inf).exp()
    return powers / powers.sum(-1, keepdim=True) * h  # <-


@fault("fully-masked-softmax", row=-1, fixed=False)
def logsumexp_of_masked_row(h, batch):
    return h.masked_fill(batch < 0, -inf).logsumexp(-1)  # <-


@fault("fully-masked-softmax", row=0)
def gradient_of_logsumexp_of_impossible_states(h, batch):
    start = batch.log()
    arrivals = (start + h).logsumexp(-1)  # <-
    return arrivals.logsumexp(0)


@fault("log-of-nonpositive", row=0)
def logsumexp_of_probabilities_that_the_model_makes_zero(h):
    start = h.log()  # <-
    return start.logsumexp(-1).logsumexp(0)


@fault("fully-masked-softmax", row=-1, fixed=False)
def multihead_attention_of_padding(h, batch):
    attention = torch.nn.MultiheadAttention(1, 1, batch_first=True)
    tokens = h[..., None]
    return attention(tokens, tokens, tokens, key_padding_mask=batch < 0)[0]  # <-


@fault("fully-masked-softmax", row=-1)
def logaddexp_of_two_masks(h, batch):
    masked = h + torch.where(batch < 0, -inf, 0.0)
    total = torch.logaddexp(masked[:, 0], masked[:, 1])  # <-
    return total.exp()


@fault("infinite-mask-arithmetic", element=-1)
def entropy_of_masked_logits(h, batch):
    logs = h.masked_fill(batch < 0, -inf).log_softmax(-1)
    return -(logs.exp() * logs).sum(-1)  # <-


@fault("infinite-mask-arithmetic", element=-1)
def temperature_after_mask(h, batch):
    scores = h.masked_fill(batch < 0, -inf) * h.mean()  # <-
    return scores.softmax(-1)[:, 0]


@fault("infinite-mask-arithmetic", element=-1)
def difference_of_masked_logs(h, batch):
    mine = h.masked_fill(batch < 0, -inf).log_softmax(-1)
    theirs = batch.masked_fill(batch < 0, -inf).log_softmax(-1)
    return (mine - theirs).exp()  # <-


@fault("infinite-mask-arithmetic", element=-1, fixed=False)
def smoothed_labels_on_masked_logits(h, batch):
    logits = h.masked_fill(batch < 0, -inf)  # <-
    return F.cross_entropy(logits, torch.zeros(6, dtype=torch.long), label_smoothing=0.1)  # <-


@fault("infinite-mask-arithmetic", row=-1)
def max_pool_of_padding_row(h, batch):
    pooled = h.masked_fill(batch < 0, -inf).amax(-1)  # <-
    return pooled - pooled.mean()  # <-


@fault("empty-reduction", samples=None)
def mean_of_no_positives(h):
    return h.sum() + h[h > 5].mean()  # <-


@fault("empty-reduction", samples=None)
def loss_over_no_positives(h, batch):
    return F.mse_loss(h[batch > 5], batch[batch > 5])  # <-


@fault("empty-reduction", samples=None, fixed=False)
def all_labels_ignored(h):
    return F.cross_entropy(h, torch.full((6,), -100))  # <-


@fault("empty-reduction")
def std_of_one_row(h):
    return h[2:3].std(0)  # <-


@fault("empty-reduction", row=-1)
def masked_mean_of_padding_row(h, batch):
    mask = (batch > 0).float()
    return (h * mask).sum(1) / mask.sum(1)  # <-


@fault("empty-reduction", samples=None)
def sum_over_count_as_number(h):
    chosen = h[h > 5]
    return chosen.sum() / len(chosen)  # <-


@fault("empty-reduction", samples=None)
def centroid_of_empty_cluster(h):
    members = F.one_hot(torch.tensor([0, 0, 1, 1, 0, 1]), 3).float()
    return (members.T @ h) / members.sum(0)[:, None]  # <-


@fault("empty-reduction", samples=None)
def scatter_mean_of_empty_group(h):
    groups = torch.tensor([0, 0, 1, 1, 0, 1])
    totals = torch.zeros(3, 4).index_add(0, groups, h)
    counts = torch.zeros(3).index_add(0, groups, torch.ones(6))
    return totals / counts[:, None]  # <-


@fault("empty-reduction", samples=None)
def mean_by_bincount(h):
    groups = torch.tensor([0, 0, 1, 1, 0, 1])
    totals = torch.zeros(3, 4).index_add(0, groups, h)
    return totals / torch.bincount(groups, minlength=3)[:, None]  # <-


@fault("empty-reduction", row=-1)
def nanmean_of_missing_row(h, batch):
    return torch.where(batch < 0, nan, batch).nanmean(1) + h.sum(1)  # <-


@healthy(element=-1)
def guarded_root(h):
    return torch.where(h > 0, torch.where(h > 0, h, 1.0).sqrt(), 0.0)


@healthy(element=-1)
def root_after_selection(h):
    return h[h > 0].sqrt()


@healthy(element=-1)
def softmax_of_partly_masked_row(h, batch):
    return h.masked_fill(batch < 0, -inf).softmax(-1) * h


@healthy(element=-1)
def discarded_nan_without_gradient(h, batch):
    return torch.where(batch > 0, batch.log(), 0.0) * h


@healthy(element=0)
def infinity_under_a_minimum(h, batch):
    return torch.minimum(1 / batch, h)


@healthy(element=-1)
def discarded_log_of_negative(h):
    return torch.where(h > 0, h.log(), 0.0)
