import torch
import torch.nn.functional as F
from torch.testing import assert_close

from support import runtime
from support.weights import latents


def test_tokens_that_keep_the_same_company_are_near():
    kinds = torch.arange(9000) % 3
    table = latents.table(10 * kinds + torch.randint(10, (9000,)), 30, 3, runtime.seeded(0))
    near = F.normalize(table, dim=-1) @ F.normalize(table, dim=-1).T
    alike = torch.arange(30)[:, None] // 10 == torch.arange(30) // 10
    assert near[alike].mean() > near[~alike].mean() + 0.5
    assert_close(table.square().mean(-1), torch.ones(30))
