"""What SGLang 0.5 wants of sgl-kernel on CUDA besides attention, in plain torch. Drafts are chains (top-k 1)."""

import torch


def fast_topk(values, topk, dim):
    return values.topk(topk, dim=dim)


def build_tree_kernel_efficient(parents, chosen, lengths, mask, positions, index, children, siblings, topk, *rest):
    assert topk == 1
    depths = torch.arange(index.shape[1], device=index.device)
    positions.copy_((lengths[:, None] + depths).flatten())
    index.copy_(torch.arange(index.numel()).view_as(index))
    children[:, :-1] = depths[1:]


def verify_tree_greedy(predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **tree):
    accepted = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    depths = torch.arange(candidates.shape[1], device=candidates.device)
    predicts[: target_predict.numel()] = target_predict.flatten()
    accept_index.copy_(retrive_index.masked_fill(depths > accepted[:, None], -1))
    accept_token_num.copy_(accepted)
