from dataclasses import replace

import pytest
from conftest import assert_matches_its_authors, probed, release

import families
import nanodlm
from families import plaid
from probes import steering


def test_the_network_and_sampler_match_the_authors():
    assert_matches_its_authors("plaid")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["steer", "window", "directions", "clean", "transfer", "anatomy"])
def test_the_steering_probes_run_on_it(name, monkeypatch, no_downloads):
    model = nanodlm.load(release("plaid"))
    model.config = replace(model.config, length=24, data="andersen", max_docs=1)
    monkeypatch.setattr(families, "load", lambda *_: model)
    monkeypatch.setattr(plaid.Plaid, "STEPS", 4)
    monkeypatch.setattr(steering, "REJECTION_LIMIT", 1)
    assert len(probed(f"{name} --num_samples=6 --direction_samples=16")) > 3
