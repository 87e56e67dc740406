import pytest
import torch
from torch.testing import assert_close

import flow_sc
from probes import feedback
from probes.lab import FlowLab


def test_each_rule_feeds_back_what_the_paper_says(runs, monkeypatch):
    lab = FlowLab("flow", {"ckpt": runs["flow"], "steps": 8})
    (model,) = lab.models
    monkeypatch.setattr(lab, "direction", lambda _: torch.eye(9)[0])
    monkeypatch.setattr(flow_sc, "decoder_pass", lambda net, x_hat, w: x_hat)
    monkeypatch.setattr(model, "head", lambda features: features)
    monkeypatch.setattr(model, "embeddings", lambda: 5 * torch.ones(9, 9))
    x_hat = torch.stack([torch.eye(9), torch.eye(9)[[0] * 9]])  # the second sample repeats

    def fed(name, value):
        hook = feedback.rule(lab, model, name, value).hook_for(range(2))
        return torch.stack([flow_sc.fed_back(hook, x_hat, None, step) for step in range(8)])

    assert fed("mag", 0.5)[:, 0, 0, 0].tolist() == [0.5] * 8
    assert fed("cutoff", 0.5)[:, 0, 0, 0].tolist() == [1] * 4 + [0] * 4
    assert_close(fed("decay", 0.3)[:, 0, 0, 0], torch.linspace(1, 0.3, 8))
    assert fed("dist", 1)[:, 0, 0, 0].tolist() == pytest.approx([1] * 7 + [5])
    assert (fed("noise", 0.2) - x_hat).std() == pytest.approx(0.2, rel=0.1)
    assert fed("projection", 1)[0, 0].diagonal().tolist() == [0] + [1] * 8
    assert fed("early-restart", 0.5).sum((2, 3)).tolist() == [[9, 9]] * 3 + [[9, 0]] * 5
