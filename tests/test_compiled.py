"""What made the step fast on a GPU, checked on the graphs that torch.compile captures."""

import pytest
import torch
from conftest import noisy_rows, tiny
from torch.testing import assert_close

import families
from families import uniform
from support import head

KINDS = {"duo": {"ctr_lambda": 0.5}, "sedd": {"ctr_lambda": 0.5}, "masked": {}}
KINDS["flow"] = {"channels": 4, "bottleneck": 4, "encoder": "table"}


@pytest.fixture
def graphs(monkeypatch):
    """Every captured graph, as the names of its operations. Each runs as it was captured."""
    captured, real = [], torch.compile

    def backend(graph, inputs):
        calls = [node.target for node in graph.graph.nodes if node.op.startswith("call")]
        captured.append([getattr(call, "__name__", call) for call in calls])
        return graph.forward

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", lambda f, **more: real(f, backend=backend, **more))
    yield captured
    torch._dynamo.reset()


def eager_and_compiled(model):
    """The loss and the gradients of one batch, before and after `speed_up`."""
    noisy = noisy_rows(model, torch.randint(3, (10, 4)))
    for compiled in False, True:
        if compiled:
            model.speed_up()
        loss = model(noisy)["loss"]
        yield loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("loss", KINDS)
def test_the_compiled_regions_are_those_that_were_measured(loss, graphs, monkeypatch):
    monkeypatch.setattr(head, "CPU_TOKENS", 4)
    assert_close(*eager_and_compiled(tiny(loss, depth=3, **KINDS[loss])), atol=1e-4, rtol=1e-4)

    # Three blocks share one graph. A flow has a second, for its pass without gradients.
    blocks = [graph for graph in graphs if "scaled_dot_product_attention" in graph]
    assert len(blocks) == (2 if loss == "flow" else 1)
    for block in blocks:
        assert block.count("scaled_dot_product_attention") == 1
        assert block.count("flip") == 2 and not {"sin", "cos", "cat"} & set(block)

    # One graph serves every chunk of logits. It takes their gradient, and writes it over them.
    (scoring,) = (graph for graph in graphs if "_autograd_grad" in graph)
    assert "copy_" in scoring and "linear" not in scoring


def test_a_forks_own_parameter_gets_its_gradient_when_compiled(graphs):
    class Scaled(uniform.Uniform):
        def __init__(self, *args):
            super().__init__(*args)
            self.scale = torch.nn.Parameter(torch.ones(()))

        def diffusion_loss(self, logits, b):
            return self.scale * super().diffusion_loss(logits, b)

    families.FAMILIES["scaled"] = Scaled
    assert_close(*eager_and_compiled(tiny("scaled")), atol=1e-4, rtol=1e-4)
    assert any("softmax" in graph for graph in graphs)


def test_a_sampler_whose_batch_shrinks_is_not_compiled_for_every_size(graphs):
    model = tiny("duo").eval()
    model.speed_up()
    for rows in range(12, 0, -1):
        model.infer(torch.zeros(rows, 4).long(), torch.ones(rows))
    assert sum("scaled_dot_product_attention" in graph for graph in graphs) <= 3
